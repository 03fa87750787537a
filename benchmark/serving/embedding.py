#!/usr/bin/env python3
"""Embeds the same sentences through Engine.encode and through sentence-transformers, which must be installed.

python benchmark/serving/embedding.py sentence-transformers/all-MiniLM-L6-v2 --dtype float16
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sentence_transformers import SentenceTransformer

import banyan

WORDS = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text().split()


def sentences(count: int, seed: int) -> list[str]:
    """From 3 to 120 words, most of them short. Each round has its own, so that no cache helps."""
    draw = random.Random(seed)
    lengths = (min(120, max(3, round(draw.lognormvariate(2.8, 0.7)))) for _ in range(count))
    return [" ".join(draw.choices(WORDS, k=length)) for length in lengths]


def measure(name: str, encode: Callable[[list[str]], Any], count: int, rounds: int) -> Any:
    times = []
    for seed in range(1 + rounds):  # the first warms up
        texts, start = sentences(count, seed), time.perf_counter()
        vectors = encode(texts)
        times.append(time.perf_counter() - start)
    print(f"{name}: median {statistics.median(times[1:]):.3f} s of", " ".join(f"{each:.3f}" for each in times[1:]))
    return vectors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--sentences", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    print(torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU", args.dtype)
    sizes = args.sentences, args.rounds
    peer = SentenceTransformer(args.model, model_kwargs={"dtype": getattr(torch, args.dtype)})
    theirs = measure("sentence-transformers", peer.encode, *sizes)
    measure("sentence-transformers, batch_size=256", lambda texts: peer.encode(texts, batch_size=256), *sizes)
    with banyan.Engine(args.model, dtype=args.dtype, max_total_tokens=1 << 16) as engine:
        ours = np.array([entry["embedding"] for entry in measure("Engine.encode", engine.encode, *sizes)])
    print(f"Largest difference: {np.abs(ours - theirs).max():.1e}")


if __name__ == "__main__":
    main()
