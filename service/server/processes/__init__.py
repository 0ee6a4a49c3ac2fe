"""One server in several processes. docs/architecture.md has the picture.

The parent (`supervisor`) keeps all that exists once. Front ends (`front_end`) parse, decode and
reply. An engine process (`engine_process`) owns each device.
"""
