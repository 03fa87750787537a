#!/usr/bin/env python3
"""Runs the yardstick on Banyan, and prints its figures beside the peers' as a table for docs/performance.md.

python benchmark/serving/speed.py qwen-27b qwen-35b gpt-oss --only single,agents,coding --no-check
python benchmark/serving/speed.py llama-8b qwen-0.6b --runs 3

Flags that this script does not know go to the yardstick.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

YARDSTICK = Path(__file__).parents[1] / "yardstick"
SERVER = f"{sys.executable} -m server --model-path {{model}} --port {{port}}"
LONGEST_CONTEXT = 65536
SHORTER_CONTEXTS = {"qwen-0.6b": 32768, "qwen-moe": 32768, "tiny": 32768}

Figures = dict[str, float]  # of one workload, by name


def measure(shape: str, yardstick_flags: list[str]) -> dict[str, Any]:
    server = f"{SERVER} --context-length {SHORTER_CONTEXTS.get(shape, LONGEST_CONTEXT)}"
    with tempfile.NamedTemporaryFile("r") as file:
        command = [sys.executable, YARDSTICK / "run.py", shape, server, "--json", file.name, *yardstick_flags]
        subprocess.run(command, check=True)
        return json.load(file)


def medians(runs: list[Any]) -> Any:
    """Figure by figure, over the runs that have it."""
    if not isinstance(runs[0], dict):
        return statistics.median(runs)
    keys = dict.fromkeys(key for run in runs for key in run)
    return {key: medians([run[key] for run in runs if key in run]) for key in keys}


def speed(figures: Figures) -> float:
    return figures.get("output_tok_s") or figures["prompt_tok_s"]


def cells(ours: Figures, peers: dict[str, Figures]) -> dict[str, str]:
    """One workload's row, by heading."""
    row = {"Banyan": f"{speed(ours):,.0f}"}
    if "share_of_limit" in ours:
        row["Of the limit"] = f"{ours['share_of_limit']:.0%}"
    for peer, theirs in peers.items():
        row[peer] = f"{speed(theirs):,.0f}"
    if peers:
        row["Ratio"] = f"{speed(ours) / max(map(speed, peers.values())):.2f}x"
    if "gap_p50_ms" in ours:
        row["First token, ms: median; p99"] = f"{ours['ttft_p50_ms']:,.0f}; {ours['ttft_p99_ms']:,.0f}"
        row["Gap, ms: median; p99"] = f"{ours['gap_p50_ms']:.1f}; {ours['gap_p99_ms']:.1f}"
    if "regret" in ours:
        row["Regret"] = f"{ours['regret']:.3f}"
    return row


def table(results: dict[str, dict[str, Figures]]) -> str:
    all_peers = json.loads((YARDSTICK / "peers.json").read_text())
    rows = []
    for case, workloads in results.items():
        for workload, ours in workloads.items():
            if workload == "start":
                continue
            peers = {peer: theirs[workload] for peer, theirs in all_peers.get(case, {}).items() if workload in theirs}
            rows.append({"Model": case, "Workload": workload} | cells(ours, peers))
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    lines = [headings, ["---"] * len(headings)]
    lines += [[row.get(heading, "-") for heading in headings] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="+")
    parser.add_argument("--runs", type=int, default=1, help="of each shape; the figures are their medians")
    args, yardstick_flags = parser.parse_known_args()
    runs = [measure(shape, yardstick_flags) for shape in args.shapes * args.runs]
    print(table(medians(runs)))


if __name__ == "__main__":
    main()
