"""The public surface as sets of one-line facts, read through public entrances alone.

The latest release's facts must all stay true. Those that end in REQUIRED go the other way: nothing
that the release offered may come to need more. Only an upgrade step in CHANGELOG.md lifts either.
"""

import inspect
import os
import re
import sys
from pathlib import Path
from typing import get_type_hints

import yaml
from prometheus_client.parser import text_string_to_metric_families

import laplace_serve
from laplace_serve import calibration_jobs, client, models, service

from .command import COMMAND, run
from .jobs import ended, numbered, submit
from .release import IMAGES, LATEST, reply
from .server import wait_until

RULES = Path(__file__).parents[2] / "docker" / "prometheus" / "rules.yml"
CHANGELOG = Path(__file__).parents[2] / "CHANGELOG.md"
REQUIRED = " is required"
_METHODS = {
    "Predictor": ("load", "predict", "predict_batch"),
    "Cooling": ("__init__", "step", "finish", "state_dict", "load_state_dict"),
    "Client": (
        *("__init__", "__enter__", "close", "predict", "predict_batch", "feedback", "submit_job"),
        *("job", "jobs", "wait_for_job", "job_results", "cancel_job", "delete_job"),
        *("stored_images", "next_images", "skip_image", "image_file", "export_images"),
        *("delete_image", "delete_images", "drift", "candidate"),
    ),
}
_UNDESCRIBED_ROUTES = ("GET /", "GET /docs", "GET /flagged", "GET /openapi.json", "GET /metrics")
_UNDESCRIBED_ROUTES += ("GET /review", "GET /overview", "HEAD /healthz", "HEAD /readyz")
# Queries select by the values of these.
_ENUMERATED_LABELS = {"code", "decision", "field", "outcome", "reason", "role", "stage", "state"}
_ENUMERATED_LABELS |= {"traffic", "verdict"}
_FILLERS = re.compile(
    r"^metric | (is a \w+|at \d+)$|(?<= argument) \d+$|: \w+$"
    r"| (takes|may be) | (query|path|header):"
)
# In one process, since each start of the command takes far longer than its help.
_EACH_HELP = """import contextlib, runpy, sys
_, script, *commands = sys.argv
for command in commands:
    sys.argv[1:] = [*command.split(), "--help"]
    with contextlib.suppress(SystemExit):
        runpy.run_path(script, run_name="__main__")
    print(end="\\0", flush=True)
"""
_KINDS = {bool: "flag", int: "number", float: "number", str: "text", list: "list", dict: "object"}


def python_facts():
    for package in (laplace_serve, models, calibration_jobs, client, service):
        for name in package.__all__:
            value, title = getattr(package, name), f"{package.__name__}.{name}"
            yield title
            if inspect.isfunction(value):
                yield from _arguments(title, value)
            elif name in _METHODS:
                for method in set(_METHODS[name]) & set(dir(value)):
                    yield from _arguments(f"{title}.{method}", getattr(value, method))
            else:  # The type of an answer.
                yield from (f"{title}.{field}" for field in get_type_hints(value))


def _arguments(title, function):
    yield title
    for at, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind in (each.VAR_KEYWORD, each.VAR_POSITIONAL) or each.name == "self":
            continue  # The tests call with all that `**` took.
        if each.kind != each.POSITIONAL_ONLY:
            yield f"{title} {each.name}="
        if each.kind != each.KEYWORD_ONLY:
            yield f"{title} {each.name} at {at}"
        if each.default is each.empty:
            yield f"{title} {each.name}{REQUIRED}"


def command_facts():
    def help_of(*commands):
        done = run("-Pc", _EACH_HELP, COMMAND, *commands, command=sys.executable)
        return done.stdout.split("\0")[:-1]

    (root,) = help_of("")
    yield from _flags("laplace-serve", root)
    commands = [entry.split()[0] for entry in _entries(root, "Commands")]
    for command, text in zip(commands, help_of(*commands), strict=True):
        yield from _flags(command, text)


def _entries(text, titles):
    """Those of each panel whose title matches."""
    panels = re.findall(rf"^(?=\S)(?:{titles}):\n((?:  .*\n)+)", text, flags=re.MULTILINE)
    return re.split(r"^  (?=\S)", "".join(panels), flags=re.MULTILINE)[1:]


def _flags(command, text):
    yield command
    for at, entry in enumerate(_entries(text, "Arguments")):
        yield f"{command} argument {at}"
        if "required]" in entry:
            yield f"{command} argument {at}{REQUIRED}"
    for entry in _entries(text, "(?!Arguments|Commands).+"):
        head = re.split(r"\s{2,}", entry)[0]
        flags = re.findall(r"(?<!\S)--?[\w-]+", head)
        yield from (f"{command} {flag}" for flag in flags)
        if "|" in head:
            choices = head.split()[-1].strip("<>[]{}").split("|")
            yield from (f"{command} {flags[0]} {choice}" for choice in choices)
        if "required]" in entry:
            yield f"{command} {flags[0]}{REQUIRED}"


def variables_at_fault(names, folder):
    """Those that `serve` names when all hold nonsense. An unknown one is named alone."""
    env = os.environ | dict.fromkeys(names, "?") | {"LAPLACE_SERVE_HOST": "127.0.0.1"}
    refusal = run("serve", succeeds=False, env=env, cwd=folder).stderr
    return set(re.findall(r"LAPLACE_SERVE_\w+", refusal))


def route_facts(server):
    for route in _UNDESCRIBED_ROUTES:
        if server.client.request(*route.split()).is_success:
            yield route
    document = reply(server, "/openapi.json").json()
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            yield (route := f"{method.upper()} {path}")
            for each in operation.get("parameters", ()):
                yield (name := f"{route} {each['in']}:{each['name']}")
                yield from _fields(document, each.get("schema", {}), name)
                if each.get("required"):
                    yield name + REQUIRED
            bodies = {"takes": operation.get("requestBody", {})}
            bodies |= {s: body for s, body in operation["responses"].items() if s.startswith("2")}
            for role, body in bodies.items():
                for media, content in body.get("content", {}).items():
                    yield (name := f"{route} {role} {media}")
                    schema = content.get("schema", {})
                    yield from _fields(document, schema, f"{name} $", is_request=role == "takes")


def _fields(document, schema, path, *, is_request=False, seen=()):
    """By their paths, since the names of the schemas are not public."""
    if reference := schema.get("$ref"):
        if reference in seen:
            return
        schema, seen = (
            document["components"]["schemas"][reference.split("/")[-1]],
            (*seen, reference),
        )
    yield from (f"{path} may be {value}" for value in schema.get("enum", ()))
    inner = [(path, each) for key in ("anyOf", "oneOf", "allOf") for each in schema.get(key, ())]
    inner += [(f"{path}[]", schema.get("items")), (f"{path}.*", schema.get("additionalProperties"))]
    for name, each in schema.get("properties", {}).items():
        yield f"{path}.{name}"
        if is_request and name in schema.get("required", ()):
            yield f"{path}.{name}{REQUIRED}"
        inner.append((f"{path}.{name}", each))
    for name, each in inner:
        if isinstance(each, dict):
            yield from _fields(document, each, name, is_request=is_request, seen=seen)


def traffic_facts(server):
    """The fields of real replies, and then the metrics that these requests have brought out."""
    form = [("files", (f"{at}.png", file)) for at, file in enumerate([*IMAGES, b"no image"])]
    result = reply(server, "/v1/predict?source=dock", content=IMAGES[-1]).json()
    labels = [{"id": result["id"], "label": "down"}, {"id": "mistyped", "class_index": 0}]
    replies = {
        "predict": result,
        "batch": reply(server, "/v1/predict/batch", files=form).json(),
        "feedback": reply(server, "/v1/feedback", json=labels).json(),
        "job": ended(server, submit(server, numbered(IMAGES))),
        "refusal": server.client.post("/v1/predict", content=b"no image").json(),
    }
    paths = ["/healthz", "/readyz", "/v1/models", "/v1/models/toy", "/v1/models/toy/drift"]
    wait_until(lambda: reply(server, "/v1/models/toy/candidate").json()["images"])
    paths += ["/v1/models/toy/candidate", "/v1/flagged/summary", "/v1/overview"]
    paths += ["/v2", "/v2/health/live", "/v2/health/ready", "/v2/models/toy/ready"]
    for name, answer in (replies | {path: reply(server, path).json() for path in paths}).items():
        yield from key_facts(answer, f"reply {name} $")
    for family in text_string_to_metric_families(reply(server, "/metrics").text):
        for sample in family.samples if family.name.startswith("laplace_serve_") else ():
            yield f"metric {sample.name} is a {family.type}"
            for label, value in sample.labels.items():
                yield f"metric {sample.name} {label}" + f"={value}" * (label in _ENUMERATED_LABELS)


def key_facts(value, path="$"):
    """Each key of some JSON, and the kind of its value unless that is null."""
    if isinstance(value, dict):
        for key, each in value.items():
            yield f"{path}.{key}"
            if each is not None:
                yield f"{path}.{key}: {_KINDS[type(each)]}"
            if key != "ood_reasons":  # Which reasons occur is up to the images.
                yield from key_facts(each, f"{path}.{key}")
    elif isinstance(value, list):
        for each in value:
            yield from key_facts(each, f"{path}[]")


def rule_facts():
    for group in yaml.safe_load(RULES.read_text())["groups"]:
        for rule in group["rules"]:
            yield (name := rule.get("alert") or rule["record"])
            yield from (f"{name} {label}" for label in rule.get("labels", ()))


def upgrade_steps(changelog=CHANGELOG):
    """For each step since the latest release, the words that it has in backticks."""
    newest = changelog.read_text("utf-8").partition(f"\n## {LATEST}\n")[0]
    steps = newest.partition("\n### Upgrade steps\n")[2].split("\n### ")[0]
    return [
        set(_words(" ".join(re.findall(r"`([^`]+)`", step))))
        for step in re.split(r"^- ", steps, flags=re.MULTILINE)[1:]
    ]


def assert_kept(facts, released, changelog=CHANGELOG):
    facts, released = set(facts), set(released)
    assert released, "Nothing was recorded."
    gone = {fact for fact in released - facts if not fact.endswith(REQUIRED)}
    demands = {f for f in facts - released if f.endswith(REQUIRED) and _owner(f) in released}
    paths = {path[:end] for path in map(_path, facts) for end in range(1, len(path) + 1)}
    steps = upgrade_steps(changelog)
    faults = [
        f"{'Gone' if fact in gone else 'New'}: {fact}  (name {', '.join(names)})"
        for fact in sorted(gone | demands)
        for names in [_names(fact, paths)]
        if not any(step >= set(names) for step in steps)
    ]
    assert not faults, "Undo these, or give an upgrade step in CHANGELOG.md:\n" + "\n".join(faults)


def _names(fact, kept_paths):
    """What a step must name: the outermost thing that changed, and what it belongs to."""
    path = _path(fact)
    gone = (end for end in range(1, len(path)) if path[:end] not in kept_paths)
    path = path[: next(gone, None)]
    subject = re.match(r"(?:[A-Z]+ /|metric )?\S+", fact)[0]
    if "$" in fact and len(path) > len(_path(fact.partition("$")[0])):
        return path[-1:]  # One step does for a field, wherever it occurs.
    owner = _path(subject)[: len(path)]
    if fact.startswith("laplace_serve."):
        owner = [word for word in owner if word != "__init__"][-1:]
    return tuple(dict.fromkeys([*owner, path[-1]]))


def _path(fact):
    """The names in a fact, from the outermost in."""
    return _words(_FILLERS.sub(" ", fact.removesuffix(REQUIRED)))


def _words(text):
    return tuple(re.findall(r"[\w/{}+-]+", text))


def _owner(fact):
    """The command, function, route or object that asks. A new one may ask for what it likes."""
    subject = fact.removesuffix(REQUIRED)
    if " $" in subject:
        return subject.rpartition(".")[0].removesuffix("[]").removesuffix(" $")
    return re.sub(r" (argument )?\S+$", "", subject)
