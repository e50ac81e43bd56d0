"""Draw the README's plot from the accuracy table of the performance page. It measures nothing."""

import re
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
ROW = re.compile(r"^\| `(\w+)`[^|]*\| (-?[\d.]+)(%?) \| (-?[\d.]+)", re.MULTILINE)


def main() -> None:
    table = (DOCS / "explanation/performance.md").read_text().partition("| Task | 8 workers | 32 |")[2]
    rows = ROW.findall(table.partition("\n\n")[0])
    figure = Figure((9, 3.2), layout="constrained")
    panels = figure.subplots(1, 2, width_ratios=[4, 1])
    for axes, unit, label in zip(panels, ["", "%"], ["Points of accuracy or AUC", "Percent of the loss"], strict=True):
        tasks = sorted((-float(few), -float(many), name) for name, few, mark, many in rows if mark == unit)
        few, many, names = zip(*tasks, strict=True)
        places = np.arange(len(names))
        axes.bar(places - 0.2, few, 0.4, label="8 workers")
        axes.bar(places + 0.2, many, 0.4, label="32 workers")
        axes.axhline(0, color="black", linewidth=0.8)
        axes.set_xticks(places, names, rotation=35, ha="right")
        axes.set(ylabel=label, axisbelow=True)
        axes.grid(axis="y", alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].legend(frameon=False)
    figure.suptitle("Held-out score against all-reduce, on simulated workers: above zero is better")
    figure.savefig(DOCS / "images/accuracy.png", dpi=100)


if __name__ == "__main__":
    main()
