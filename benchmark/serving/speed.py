#!/usr/bin/env python3
"""Runs the yardstick on Banyan, prints the figures beside the peers' as a table, and draws the README's chart."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

BENCHMARK = Path(__file__).parents[1]
SERVER = f"{sys.executable} -m server --model-path {{model}} --port {{port}} --context-length 32768"
WORKLOADS = ["agents", "single", "chat", "offline", "long"]
COLOURS = {"Banyan": "#1a7f4b", "vLLM": "#8a94a6", "SGLang": "#c3c9d4"}

Figures = dict[str, dict[str, dict[str, float]]]  # by engine, workload and name


def measure(shape: str) -> dict[str, Any]:
    with tempfile.NamedTemporaryFile("r") as file:
        subprocess.run([sys.executable, BENCHMARK / "yardstick/run.py", shape, SERVER, "--json", file.name], check=True)
        return json.load(file)


def medians(runs: list[Any]) -> Any:
    """Figure by figure, over the runs that have it."""
    if not isinstance(runs[0], dict):
        return statistics.median(runs)
    keys = dict.fromkeys(key for run in runs for key in run)
    return {key: medians([run[key] for run in runs if key in run]) for key in keys}


def speeds(figures: Figures, workload: str) -> dict[str, float]:
    return {engine: next(iter(figures[engine][workload].values())) for engine in COLOURS}


def table(results: dict[str, Figures]) -> str:
    lines = ["| Model | Workload | Banyan | vLLM | SGLang | Against the better | Regret |", "|---" * 7 + "|"]
    for shape, figures in results.items():
        for workload in WORKLOADS:
            ours, *theirs = speeds(figures, workload).values()
            regret = figures["Banyan"][workload].get("regret")
            cells = [shape, workload, *(f"{speed:,.0f}" for speed in (ours, *theirs)), f"{ours / max(theirs):.2f}x"]
            lines.append(f"| {' | '.join(cells)} | {'' if regret is None else f'{regret:.3f}'} |")
    return "\n".join(lines)


def draw(results: dict[str, Figures], path: Path) -> None:
    from matplotlib import pyplot

    figure, panels = pyplot.subplots(1, len(results), figsize=(5.2 * len(results), 3.6), squeeze=False)
    for panel, (shape, figures) in zip(panels[0], results.items()):
        for row, workload in enumerate(WORKLOADS):
            found = speeds(figures, workload)
            best = max(found["vLLM"], found["SGLang"])
            for offset, (engine, speed) in zip((-0.27, 0, 0.27), found.items()):
                bars = panel.barh(
                    row + offset, speed / best, 0.25, color=COLOURS[engine], label=None if row else engine
                )
                label = f"{speed:,.0f}" + (f"  ({speed / best:.2f}x)" if engine == "Banyan" else "")
                panel.bar_label(bars, [label], padding=3, fontsize=8, weight="bold" if engine == "Banyan" else "normal")
        panel.set(title=f"{shape}: tokens per second", yticks=range(len(WORKLOADS)), yticklabels=WORKLOADS, xticks=[])
        panel.invert_yaxis()
        panel.margins(x=0.3)
        panel.tick_params(left=False)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panel.legend(loc="lower right", frameon=False)
    figure.tight_layout()
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", default="llama-8b,qwen-0.6b", help="comma-separated")
    parser.add_argument("--runs", type=int, default=3, help="of each shape; the figures are their medians")
    parser.add_argument("--figures", type=Path, nargs="+", help="skip the runs, and read the yardstick's --json files")
    parser.add_argument("--chart", type=Path, default=BENCHMARK.parent / "docs/speed.png")
    args = parser.parse_args()
    runs = (
        [json.loads(path.read_text()) for path in args.figures]
        if args.figures
        else [measure(shape) for shape in args.shapes.split(",") * args.runs]
    )
    peers = json.loads((BENCHMARK / "yardstick/peers.json").read_text())
    results = {shape: {"Banyan": ours} | peers[shape] for shape, ours in medians(runs).items()}
    print(table(results))
    draw(results, args.chart)


if __name__ == "__main__":
    main()
