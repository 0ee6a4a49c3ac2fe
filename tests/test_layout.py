import ast
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MAY_IMPORT = {
    "models": set(),
    "service": {"models"},
    "calibration_jobs": {"models"},
    "cli": {"models", "service", "calibration_jobs"},
}


def imported_folders(file):
    package = ("laplace_serve", *file.relative_to(ROOT).parts[:-1])
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, module = getattr(node, "level", 0), getattr(node, "module", None)
            start = package[: len(package) + 1 - level] if level else ()
            for alias in node.names:
                parts = ".".join(filter(None, [*start, module, alias.name])).split(".")
                if parts[0] == "laplace_serve":
                    yield parts[1]


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_run_one_way(folder):
    used = {name for file in (ROOT / folder).rglob("*.py") for name in imported_folders(file)}
    assert used == MAY_IMPORT[folder] | {folder}


def test_every_package_is_listed_for_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {file.parent for name in MAY_IMPORT for file in (ROOT / name).rglob("*.py")}
    assert set(listed) == {".".join(("laplace_serve", *f.relative_to(ROOT).parts)) for f in folders}
