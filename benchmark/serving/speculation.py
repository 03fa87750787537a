"""Measures speculative decoding against plain decoding, through banyan.Engine.

    python benchmark/serving/speculation.py MODEL HEAD [--trees 3,1,4 5,4,16]
    python benchmark/serving/speculation.py --round-cost qwen-27b qwen-35b [--layers 8]

Decoding is greedy. A prompt is left out for every variant if its plain answer loops, by `training.samples.loops`: over
a quarter of its runs of 12 tokens repeat an earlier run. Speeds count prefill too. The accept length is tokens per
decode step, whether or not the step held drafts. Each variant prints a line of JSON, and a table ends the run.
Each request has a cache salt of its own, so that none drafts from an earlier answer to its prompt.
"""

import argparse
import asyncio
import itertools
import json
import sys
import time
import traceback
import uuid
from pathlib import Path
from typing import Any

from banyan import Engine
from banyan.training.samples import loops
from round_cost import LOADS, decode_steps, report_round_cost
from speculation_prompts import EDITING, VARIED

sys.path.insert(0, str(Path(__file__).parents[1] / "yardstick"))
from shapes import SHAPES  # noqa: E402

Json = dict[str, Any]
Prompts = list[list[int]]


def tree_flags(tree: str) -> Json:
    steps, topk, nodes = map(int, tree.split(","))
    return {"speculative_num_steps": steps, "speculative_eagle_topk": topk, "speculative_num_draft_tokens": nodes}


def eagle3(head: str | Path) -> Json:
    return {"speculative_algorithm": "EAGLE3", "speculative_draft_model_path": str(head)}


def run_users(engine: Engine, prompts: Prompts, users: int, tokens: int) -> list[tuple[Json, float]]:
    """Each prompt's reply and seconds, in the order of their ends. A user takes the next prompt as one ends."""
    left, results = iter(prompts), []

    async def user() -> None:
        for prompt in left:
            began = time.perf_counter()
            sampling = {"temperature": 0, "max_new_tokens": tokens}
            reply = await engine.async_generate(prompt, sampling, cache_salt=uuid.uuid4().hex)
            results.append((reply, time.perf_counter() - began))

    async def everyone() -> None:
        await asyncio.gather(*(user() for _ in range(users)))

    asyncio.run(everyone())
    return results


def figures(replies: list[Json], seconds: float) -> Json:
    tokens = sum(len(reply["output_ids"]) for reply in replies)
    accept_length = (tokens - len(replies)) / sum(map(decode_steps, replies))
    return {"tokens_per_s": round(tokens / seconds, 1), "accept_length": round(accept_length, 3)}


class Comparison:
    """The plain variant must be measured first: it settles which prompts count."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        self._kept: dict[str, list[int]] = {}

    def measure(self, engine: Engine) -> Json:
        arguments, result = self._arguments, {}
        warming = [encode(engine, f"Count from {start} to 100.") for start in range(arguments.users)]
        run_users(engine, warming, arguments.users, 4)
        run_users(engine, warming[:1], 1, 16)
        varied, editing = ([encode(engine, text) for text in texts[: arguments.prompts]] for texts in (VARIED, EDITING))
        result["one user"] = self._alone(engine, "varied", varied)
        result["editing"] = self._alone(engine, "editing", editing)
        kept = [varied[index] for index in self._kept["varied"]]
        requests = list(itertools.islice(itertools.cycle(kept), arguments.users * arguments.rounds))
        began = time.perf_counter()
        replies = [reply for reply, _ in run_users(engine, requests, arguments.users, arguments.tokens)]
        result[f"{arguments.users} users"] = figures(replies, time.perf_counter() - began)
        return result

    def _alone(self, engine: Engine, task: str, prompts: Prompts) -> Json:
        indices = self._kept.get(task, range(len(prompts)))
        results = dict(zip(indices, run_users(engine, [prompts[i] for i in indices], 1, self._arguments.tokens)))
        kept = self._kept.setdefault(task, [i for i, (reply, _) in results.items() if not loops(reply["output_ids"])])
        replies, seconds = zip(*(results[index] for index in kept))
        return figures(list(replies), sum(seconds)) | {"prompts": len(kept), "looping": len(prompts) - len(kept)}


def encode(engine: Engine, text: str) -> list[int]:
    return engine.request("/tokenize", messages=[{"role": "user", "content": text}])["tokens"]


def compare(arguments: argparse.Namespace) -> bool:
    """Whether every variant ran."""
    variants = {
        "plain": {"speculative_algorithm": "NONE"},
        "EAGLE3": eagle3(arguments.head),
        "EAGLE3 alone": eagle3(arguments.head) | {"disable_speculative_copying": True},
        "NGRAM": {"speculative_algorithm": "NGRAM"},
    }
    variants |= {f"EAGLE3 {tree}": eagle3(arguments.head) | tree_flags(tree) for tree in arguments.trees}
    comparison, results = Comparison(arguments), {}
    for name, flags in variants.items():
        try:
            with Engine(arguments.model, **arguments.settings | flags) as engine:
                results[name] = comparison.measure(engine)
                print(json.dumps({"variant": name, "device": device_name(engine)} | results[name]), flush=True)
        except Exception:
            print(f"{name} failed:\n{traceback.format_exc()}", file=sys.stderr, flush=True)
    print(f"\n{'variant':16}{'task':12}{'tokens/s':>10}{'x plain':>10}{'accept length':>15}")
    for name, result in results.items():
        for task, row in result.items():
            speed = row["tokens_per_s"]
            gain = f"{speed / results['plain'][task]['tokens_per_s']:.2f}" if "plain" in results else "-"
            print(f"{name:16}{task:12}{speed:>10,.1f}{gain:>10}{row['accept_length']:>15.2f}")
    return len(results) == len(variants)


def device_name(engine: Engine) -> str:
    return engine.server_info()["device"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?")
    parser.add_argument("head", nargs="?", help="an EAGLE-3 head for the model")
    parser.add_argument("--trees", nargs="*", default=[], metavar="STEPS,TOPK,NODES", help="more EAGLE3 variants")
    parser.add_argument("--tokens", type=int, default=128, help="the longest answer")
    parser.add_argument("--prompts", type=int, help="only the first so many of each task")
    parser.add_argument("--users", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=6, help="requests from each of those users")
    parser.add_argument("--settings", type=json.loads, default={}, metavar="JSON", help="for every Engine")
    rounds = parser.add_argument_group("the cost of a round, in place of the comparison")
    rounds.add_argument("--round-cost", nargs="+", choices=SHAPES, metavar="SHAPE", help="of the yardstick's")
    rounds.add_argument("--layers", type=int, help="a shallow twin, whose ratio is higher than the whole model's")
    rounds.add_argument("--loads", nargs="+", choices=LOADS, default=LOADS[:2])
    rounds.add_argument("--context-share", type=float, default=1.0, help="of the loads' prompts, for a quick trial")
    rounds.add_argument("--accept-length", type=float, default=3.4, help="tokens a round, for the projection")
    rounds.add_argument("--no-timing", action="store_true", help="print only the cost model's figures")
    arguments = parser.parse_args()
    if arguments.round_cost:
        for name in arguments.round_cost:
            report_round_cost(name, arguments)
    elif not arguments.head:
        parser.error("give MODEL and HEAD, or --round-cost")
    elif not compare(arguments):
        sys.exit(1)


if __name__ == "__main__":
    main()
