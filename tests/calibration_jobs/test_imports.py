"""What importing the package, or asking for help, brings in."""

import subprocess
import sys

import pytest


def python(code):
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("first", ["", ".fitting.job"])
def test_fit_is_the_function_whatever_is_imported_first(first):
    python(
        f"import laplace_serve.calibration_jobs{first}\n"
        "from laplace_serve.calibration_jobs import fit as before\n"
        "from laplace_serve.calibration_jobs.fitting import job, tuning\n"
        "from laplace_serve import calibration_jobs\n"
        "assert before is calibration_jobs.fit is job.fit"
    )


def test_help_imports_nothing_heavy():
    python(
        "import sys\n"
        "from laplace_serve.cli.main import app\n"
        "for command in ('fit', 'train', 'evaluate', 'score'):\n"
        "    app([command, '--help'], standalone_mode=False)\n"
        "assert not {'scipy', 'onnx', 'onnxruntime', 'ray', 'torch'} & sys.modules.keys()"
    )
