"""Perplexity and weight memory, as a table with a row for each quoted set of server flags.

    python benchmark/tools/perplexity.py "--model MODEL" "--model MODEL --quantization fp8"

The text is the opening Queries of Isaac Newton's Opticks (1730), which is in the public domain. On a GPU the table
also has the peak of allocated memory while loading. `--tokens 0` measures memory alone.
"""

import argparse
import math
import shlex
import time
from pathlib import Path
from typing import Any

import torch

from banyan import Engine
from banyan.models.load import load_model
from banyan.settings.command_line import Parser
from banyan.settings.config import ModelConfig
from banyan.settings.flags import build_config
from banyan.text.tokenizer import Tokenizer

TEXT = Path(__file__).with_name("opticks.txt")
WINDOW = 1024  # tokens, scored apart from the other windows


def memory(config: ModelConfig) -> list[str]:
    on_gpu = torch.cuda.is_available()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    before, start = torch.cuda.memory_allocated(), time.perf_counter()
    weights = load_model(config, torch.device("cuda" if on_gpu else "cpu")).parameters
    seconds, held = time.perf_counter() - start, sum(tensor.nbytes for tensor in weights.tensors())
    peak = torch.cuda.max_memory_allocated() - before
    return [f"{held / 1e6:,.0f}", f"{peak / 1e6:,.0f} ({peak / held:.2f}x)" if on_gpu else "", f"{seconds:.1f}"]


def perplexity(settings: dict[str, Any], config: ModelConfig, tokens: int) -> float:
    ids = Tokenizer.load(config).encode(TEXT.read_text(), add_special_tokens=False)[:tokens]
    windows = [ids[i : i + WINDOW] for i in range(0, len(ids), WINDOW)]
    with Engine(**{"max_total_tokens": 2 * WINDOW, "disable_cuda_graph": True} | settings) as engine:
        scoring = {"return_logprob": True, "logprob_start_len": 0, "progress": False}
        answers = engine.generate(windows, {"max_new_tokens": 1}, **scoring)
    logprobs = [entry[0] for answer in answers for entry in answer["meta_info"]["input_token_logprobs"][1:]]
    return math.exp(-sum(logprobs) / len(logprobs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="+")
    parser.add_argument("--tokens", type=int, default=4096)
    arguments = parser.parse_args()
    flags = Parser()
    first = None
    defaults = vars(flags.parse_args([]))
    print(
        "| Flags | Perplexity | Change | Weights, MB | Peak while loading, MB | Seconds to load |\n" + "|---" * 6 + "|"
    )
    for row in arguments.rows:
        values = vars(flags.parse_args(shlex.split(row)))
        config, scores = build_config(values).model, ["", ""]
        sizes = memory(config)
        torch.cuda.empty_cache()
        if arguments.tokens:
            given = {name: value for name, value in values.items() if value != defaults.get(name)}
            score = perplexity(given, config, arguments.tokens)
            first = first or score
            scores = [f"{score:.2f}", f"{score / first - 1:+.1%}"]
        print("| " + " | ".join([f"`{row}`", *scores, *sizes]) + " |", flush=True)


if __name__ == "__main__":
    main()
