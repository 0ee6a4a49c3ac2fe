from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOK = Path(__file__).parents[1] / "examples" / "fit_a_module.ipynb"
QUIETLY = """
import logging
log = logging.getLogger("laplace_serve")
assert (log.level, log.handlers, log.propagate) == (0, [], True)
log.setLevel("ERROR")
from laplace_serve.calibration_jobs import score
_ = score("bundles/digits", test, out="results.csv")
"""


def test_the_notebook_runs_and_shows_its_progress(tmp_path, monkeypatch):
    for variable in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(variable, str(tmp_path / "jupyter"))
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(QUIETLY))
    NotebookClient(notebook, timeout=120).execute(cwd=str(tmp_path))

    *outputs, quiet = (cell.outputs for cell in notebook.cells if cell.cell_type == "code")
    shown = [output for cell in outputs for output in cell]
    printed = "".join(each.text for each in shown if each.get("name") == "stdout")
    bars = [each.data["text/html"] for each in shown if each.output_type == "display_data"]
    assert '<progress value="449" max="449"></progress> val (Subset): 449/449' in bars
    (report,) = (each for each in bars if "<table>" in each)
    assert ">449 validation images</th>" in report
    assert "Wrote bundles/digits" in report
    assert "Calibrating on 449 validation images" in printed
    assert "stretch to 8x8 (bilinear), gray, mean 0.3, std 0.4" in printed
    assert "Passed: True" in printed
    assert "digit: flagged False" in printed
    assert "noise: flagged True" in printed
    assert quiet == []
