"""examples/flights.ipynb on the whole table, against the same notebook in Keras on pandas: test AUC, and lines."""

import argparse
import os
import re
import tempfile
import time
from pathlib import Path

import nbclient
import nbformat

from benchmarks.serving import verdict
from examples import flights_table

ROOT = Path(__file__).parents[1]
NOTEBOOKS = {"Keras on pandas": "benchmarks/flights_on_pandas.ipynb", "sparktrain": "examples/flights.ipynb"}
TARGET = 0.005


def run(path: Path, folder: str, workers: int) -> tuple[float, int]:
    """Its test AUC, and its lines of code."""
    notebook = nbformat.read(path, 4)
    variables = os.environ | {"SPARK_LOCAL_IP": "127.0.0.1", "MLFLOW_DISABLE_TELEMETRY": "true"}
    variables["PYSPARK_SUBMIT_ARGS"] = f"--master local[{workers}] --conf spark.ui.enabled=false pyspark-shell"
    nbclient.NotebookClient(notebook, timeout=1800).execute(cwd=folder, env=variables)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    printed = "".join(output.get("text", "") for cell in cells for output in cell.outputs)
    lines = sum(bool(line.strip()) for cell in cells for line in cell.source.splitlines())
    return float(re.search(r"Test AUC: ([\d.]+)", printed)[1]), lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    workers, results = parser.parse_args().workers, []
    with tempfile.TemporaryDirectory() as folder:
        flights_table.write(f"{folder}/flights.parquet")
        for name, path in NOTEBOOKS.items():
            began = time.monotonic()
            results.append(run(ROOT / path, folder, workers))
            print(f"{name}: AUC {results[-1][0]:.4f}, {results[-1][1]} lines, {time.monotonic() - began:.0f} s")
    (their_auc, their_lines), (auc, lines) = results
    print(f"  AUC {auc - their_auc:+.4f} (target within {TARGET:g}: {verdict(abs(auc - their_auc) <= TARGET)})")
    print(f"  {lines - their_lines:+d} lines (target no more: {verdict(lines <= their_lines)})")


if __name__ == "__main__":
    main()
