-- One wrk thread a connection, so that each reply can be held against its own request.
-- Arguments: a file with a line "CLASS PATH" for each image, the connections, and the deadline.
local ffi = require("ffi")
ffi.cdef("typedef struct { long s, ns; } timespec; int clock_gettime(int, timespec *);")
local clock, MONOTONIC = ffi.new("timespec"), 1

local function now()
  ffi.C.clock_gettime(MONOTONIC, clock)
  return tonumber(clock.s) + tonumber(clock.ns) / 1e9
end

local threads = 0
function setup(thread)
  thread:set("id", threads)
  threads = threads + 1
end

local requests, classes, times, turn = {}, {}, {}, 0
local deadline, sent

function init(args)
  deadline = tonumber(args[3])
  local headers, number = { ["Content-Type"] = "application/octet-stream" }, 0
  for line in io.lines(args[1]) do
    if number % tonumber(args[2]) == id then
      local class, path = line:match("(%d+) (.*)")
      local file = assert(io.open(path, "rb"))
      table.insert(requests, wrk.format("POST", nil, headers, file:read("*a")))
      table.insert(classes, class)
      file:close()
    end
    number = number + 1
  end
end

function request()
  turn, sent = turn % #requests + 1, now()
  return requests[turn]
end

local function finish(line)
  io.write(line .. "\n")
  io.flush()
  wrk.thread:stop()
end

function response(status, _, body)
  local received = now()
  if status ~= 200 or body:match('"class_index": ?(%d+)') ~= classes[turn] then
    local reply = body:sub(1, 300):gsub("%s", " ")
    return finish(("fault expected class %s, and got %d %s"):format(classes[turn], status, reply))
  end
  table.insert(times, ("%.6f %.6f"):format(sent, received))
  if received > deadline then
    finish("times " .. table.concat(times, " "))
  end
end

function done(summary)
  local errors = summary.errors
  local broken = errors.connect + errors.read + errors.write
  if broken > 0 then
    io.write(("fault %d connections broke\n"):format(broken))
  end
end
