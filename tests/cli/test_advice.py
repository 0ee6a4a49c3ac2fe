"""Each message names only options of the command that shows it, or else says whose they are.

A command's messages are the strings of all that its function names, and so on from there.
"""

import ast
import re
from functools import cache
from importlib.util import resolve_name
from pathlib import Path

import pytest
from typer.main import get_command

from laplace_serve.cli.main import app

ROOT = Path(__file__).parents[2]
OPTIONS = {
    name: {word for each in command.params for word in (*each.opts, *each.secondary_opts)}
    for name, command in get_command(app).commands.items()
}
OTHER_PROGRAMS = {"ray start": {"--head"}, "tar": {"--hard-dereference"}, "Docker": {"--gpus"}}
# A command that lacks these options never shows the messages that name them here.
NOT_SHOWN = {
    # Only for one who has chosen float16, the torch engine, a cluster or a new class.
    "models.bundle.load_check.run_load_check": {"--precision"},
    "models.bundle.load_check._refusal": {"--precision", "--engine"},
    "models.engines.factory.open_engine": {"--precision"},
    "models.engines.factory._torch_engine": {"--engine"},
    "models.engines.pytorch.TorchEngine": {"--engine"},
    "models.engines.onnx_runtime.graph_in": {"--precision"},
    "calibration_jobs.data.load.open_dataset": {"--ray"},
    "calibration_jobs.updating.labels": {"--new-class"},
    # A bundle's network has passed these checks in its fit.
    "models.networks.build_network": {"--width", "--size"},
    "models.networks.weights._FACTORY_REMEDY": {"--model"},
    # `update` takes only the number from it.
    "calibration_jobs.fitting.settings.greatest_need": {
        "--coverage",
        "--false-flag-rate",
        "--max-error",
    },
}


@cache
def parse(module):
    """What the module defines, by name, and the module and name of what it imports."""
    path = ROOT.joinpath(*module.split(".")[1:])
    files = (path / "__init__.pyi", path / "__init__.py", path.with_suffix(".py"))
    if not (file := next(filter(Path.is_file, files), None)):
        return {}, {}
    tree, defined, imported = ast.parse(file.read_text()), {}, {}
    for node in tree.body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            defined[node.name] = node
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            for target in getattr(node, "targets", None) or [node.target]:
                defined[ast.unparse(target)] = node
    package = module if path.is_dir() else module.rpartition(".")[0]
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.level:
            origin = resolve_name("." * node.level + (node.module or ""), package)
            for each in node.names:
                imported.setdefault(each.asname or each.name, []).append((origin, each.name))
    return defined, imported


@cache
def code_of(node):
    return list(walk(node))


def walk(node):
    """Without docstrings and annotations, which no user sees and which run nothing."""
    yield node
    for name, value in ast.iter_fields(node):
        for child in value if isinstance(value, list) else [value]:
            is_docstring = isinstance(child, ast.Expr) and isinstance(child.value, ast.Constant)
            is_code = name not in ("annotation", "returns") and not is_docstring
            is_text = isinstance(node, ast.JoinedStr) and isinstance(child, ast.Constant)
            if isinstance(child, ast.AST) and is_code and not is_text:
                yield from walk(child)


def text_of(node):
    if isinstance(node, ast.JoinedStr):
        return "".join(text_of(each) or "…" for each in node.values)
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "command_line":
        return " ".join(map(text_of, node.args))
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def messages(module, name, seen):
    if (module, name) in seen:
        return
    seen.add((module, name))
    defined, imported = parse(module)
    for origin in imported.get(name, ()):
        yield from messages(*origin, seen)
    for node in code_of(defined[name]) if name in defined else ():
        if isinstance(node, ast.Name):
            yield from messages(module, node.id, seen)
        elif isinstance(node, ast.Attribute):
            for origin in imported.get(getattr(node.value, "id", None), ()):
                yield from messages(".".join(origin), node.attr, seen)
        elif " " in (text := text_of(node)):
            yield f"{module}.{name}".removeprefix("laplace_serve."), text


def foreign_options(command, text):
    for sentence in re.split(r"(?<=\.) (?=[A-Z])", text):
        known = {*OPTIONS[command], "--help"}
        for name, options in (OPTIONS | OTHER_PROGRAMS).items():
            if re.search(rf"\b{name}\b(?! set)", sentence, re.IGNORECASE):
                known |= options
        yield from set(re.findall(r"(?<![\w(-])--[a-z][\w-]+|(?<= \()--[\w-]+", sentence)) - known


@cache
def messages_of(command):
    return set(messages("laplace_serve.cli.main", command, set()))


@pytest.mark.parametrize("command", OPTIONS)
def test_advice_names_the_commands_own_options_or_another_command(command):
    found = messages_of(command)
    if command == "demo":  # It gives the jobs that it runs all their options and data itself.
        found = {(place, text) for place, text in found if ".demo" in place}
    if command == "train":  # as its `explain_errors` does
        found = {
            (place, text.replace("--model ", "--arch ") if "cli." not in place else text)
            for place, text in found
        }
    assert len(found) > 5
    dead_ends = [
        f"{place}: {option} in {text!r}"
        for place, text in found
        for option in foreign_options(command, text)
        if option not in NOT_SHOWN.get(place, NOT_SHOWN.get(place.rpartition(".")[0], ()))
    ]
    assert not dead_ends, "\n".join(dead_ends)


def test_it_reaches_the_advice_that_commands_share():
    for command in ("evaluate", "update", "recalibrate"):
        texts = [text for _, text in messages_of(command)]
        assert any("`fit --classes FILE`" in text for text in texts)
        assert list(foreign_options(command, "It did not fit. Give --classes.")) == ["--classes"]
