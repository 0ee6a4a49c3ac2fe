"""Programs that tests need. .ci/run puts those from conda-forge into .tools."""

import os
import shutil
from pathlib import Path

import pytest

_TOOLS = Path(__file__).parents[2] / ".tools" / "bin"


def program(name):
    """Its path. Without it the test is skipped, or fails in CI."""
    if found := shutil.which(name, path=f"{_TOOLS}{os.pathsep}{os.environ['PATH']}"):
        return found
    lack = pytest.fail if os.environ.get("CI") else pytest.skip
    return lack(f"needs {name}, which .ci/run installs")
