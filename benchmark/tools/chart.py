#!/usr/bin/env python3
"""Draws the README's chart from the first table of docs/performance.md."""

import argparse
import itertools
import math
from pathlib import Path

from matplotlib import pyplot
from matplotlib.axes import Axes

DOCS = Path(__file__).parents[2] / "docs"
WORKLOADS = ["coding", "coding-cold", "agents", "single"]
BANYAN_COLOUR = "#1a7f4b"
VLLM_COLOUR = "#8a94a6"
BAR_HEIGHT = 0.36
PANELS_ACROSS = 3
MISSING = "-"

Row = dict[str, str]  # by heading


def read_table() -> dict[str, dict[str, Row]]:
    """Rows by model and workload. A model is named only in its first row."""
    lines = (DOCS / "performance.md").read_text().splitlines()
    from_table = itertools.dropwhile(lambda line: not line.startswith("|"), lines)
    table = itertools.takewhile(lambda line: line.startswith("|"), from_table)
    headings, _rule, *body = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table]
    models: dict[str, dict[str, Row]] = {}
    model = ""
    for cells in body:
        row = dict(zip(headings, cells))
        model = row["Model"] or model
        models.setdefault(model, {})[row["Workload"]] = row
    return models


def number(cell: str) -> float:
    return 0 if cell == MISSING else float(cell.replace(",", ""))


def draw_model(panel: Axes, model: str, rows: dict[str, Row]) -> None:
    """Each workload is scaled to its faster engine."""
    measured = [workload for workload in WORKLOADS if workload in rows]
    for workload in measured:
        row = rows[workload]
        position = WORKLOADS.index(workload)
        fastest = max(number(row["Banyan"]), number(row["vLLM"]))
        is_compared = row["vLLM"] != MISSING
        ours = panel.barh(position - BAR_HEIGHT / 2, number(row["Banyan"]) / fastest, BAR_HEIGHT, color=BANYAN_COLOUR)
        theirs = panel.barh(position + BAR_HEIGHT / 2, number(row["vLLM"]) / fastest, BAR_HEIGHT, color=VLLM_COLOUR)
        our_label = f"{row['Banyan']}  ({row['Ratio']})" if is_compared else row["Banyan"]
        panel.bar_label(ours, [our_label], padding=3, fontsize=9, weight="bold")
        panel.bar_label(theirs, [row["vLLM"] if is_compared else "vLLM has no figure"], padding=3, fontsize=9)
    for position, workload in enumerate(WORKLOADS):
        if workload not in rows:
            panel.text(0.02, position, "not measured", fontsize=9, verticalalignment="center")
    panel.set(title=model, xticks=[], xlim=(0, 1.65), ylim=(len(WORKLOADS) - 0.5, -0.5))
    panel.set_yticks(range(len(WORKLOADS)), WORKLOADS)
    panel.tick_params(left=False)
    panel.spines[["top", "right", "bottom"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=DOCS / "speed.png", help="by default, the README's picture")
    args = parser.parse_args()

    models = read_table()
    down = math.ceil(len(models) / PANELS_ACROSS)
    size = 3.7 * PANELS_ACROSS, 3.0 * down
    figure, grid = pyplot.subplots(down, PANELS_ACROSS, figsize=size, sharey=True, layout="constrained")
    panels = list(grid.flat)
    for spare in panels[len(models) :]:
        spare.set_visible(False)
    for panel, (model, rows) in zip(panels, models.items()):
        draw_model(panel, model, rows)
    bars = panels[0].containers[:2]
    figure.legend(bars, ["Banyan", "vLLM 0.36"], loc="outside lower center", ncols=2, frameon=False)
    figure.suptitle("Tokens per second on one H100")
    figure.savefig(args.output, dpi=120)


if __name__ == "__main__":
    main()
