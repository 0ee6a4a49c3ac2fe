import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
TOP_FOLDERS = ("models", "service", "calibration_jobs", "cli", "client")


def test_every_package_is_listed_for_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {file.parent for name in TOP_FOLDERS for file in (ROOT / name).rglob("*.py")}
    assert set(listed) == {".".join(("laplace_serve", *f.relative_to(ROOT).parts)) for f in folders}
