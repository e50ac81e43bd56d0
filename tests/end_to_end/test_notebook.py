import re

import nbclient
import nbformat
import pytest

from examples import flights_table
from tests.support import drivers

pytestmark = pytest.mark.slow


def test_the_example_notebook_runs_in_a_kernel_with_a_live_bar_and_no_noise(tmp_path):
    notebook = nbformat.read(drivers.ROOT / "examples" / "digits.ipynb", 4)
    variables = drivers.variables(tmp_path, IPYTHONDIR=tmp_path / "ipython", PYTHONPATH=drivers.ROOT)
    variables["PYSPARK_SUBMIT_ARGS"] = "--master local[2] --conf spark.ui.enabled=false pyspark-shell"
    del variables["TF_CPP_MIN_LOG_LEVEL"]
    nbclient.NotebookClient(notebook, timeout=180).execute(cwd=tmp_path, env=variables)

    def outputs(words):
        return next(cell.outputs for cell in notebook.cells if cell.cell_type == "code" and words in cell.source)

    def printed(words, stream="stdout"):
        return "".join(output.text for output in outputs(words) if output.get("name") == stream)

    assert re.search(r"\rEpoch \d+/12 +\d+%\|.*loss: \d", printed(".fit("))
    assert re.search(r"Epoch 1/12 - .* val_accuracy: ", printed(".fit("))
    assert printed(".fit(", "stderr") == ""
    assert any("image/png" in output.get("data", {}) for output in outputs("plt.plot"))
    assert "|digit|guess|" in printed(".predict(")
    assert float(re.search(r"Test accuracy: ([\d.]+)%", printed(".evaluate("))[1]) > 90


def test_the_flights_notebook_takes_a_sample_from_parquet_to_a_served_model(tmp_path):
    flights_table.write(tmp_path / "flights.parquet", 20_000)
    notebook = nbformat.read(drivers.ROOT / "examples" / "flights.ipynb", 4)
    variables = drivers.variables(tmp_path, IPYTHONDIR=tmp_path / "ipython", PYTHONPATH=drivers.ROOT)
    variables["PYSPARK_SUBMIT_ARGS"] = "--master local[2] --conf spark.ui.enabled=false pyspark-shell"
    nbclient.NotebookClient(notebook, timeout=600).execute(cwd=tmp_path, env=variables)

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    printed = "".join(output.get("text", "") for output in outputs)
    assert float(re.search(r"Test AUC: ([\d.]+)", printed)[1]) > 0.62
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 2
    assert len(re.findall(r"\[0\.\d+ *\]", outputs[-1].data["text/plain"])) == 3
