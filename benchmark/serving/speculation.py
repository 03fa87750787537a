"""Measures speculative decoding against plain decoding, through banyan.Engine.

    python benchmark/serving/speculation.py MODEL HEAD [--trees 3,1,4 5,4,16]
    python benchmark/serving/speculation.py --round-cost llama-8b

Decoding is greedy. A prompt is left out for every variant if its plain answer loops, by `training.samples.loops`: over
a quarter of its runs of 12 tokens repeat an earlier run. Speeds count prefill too. The accept length is tokens per
decode step, whether or not the step held drafts. Each variant prints a line of JSON, and a table ends the run.
"""

import argparse
import asyncio
import itertools
import json
import random
import statistics
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import Any

from banyan import Engine
from banyan.training.samples import loops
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


def decode_steps(reply: Json) -> int:
    """Verifications, and the steps that gave one token without drafts. The first token is the prefill's."""
    meta = reply["meta_info"]
    verifications = meta.get("spec_verify_ct", 0)
    return meta["completion_tokens"] - 1 - round(verifications * (meta.get("spec_accept_length", 1) - 1))


def run_users(engine: Engine, prompts: Prompts, users: int, tokens: int) -> list[tuple[Json, float]]:
    """Each prompt's reply and seconds, in the order of their ends. A user takes the next prompt as one ends."""
    left, results = iter(prompts), []

    async def user() -> None:
        for prompt in left:
            began = time.perf_counter()
            reply = await engine.async_generate(prompt, {"temperature": 0, "max_new_tokens": tokens})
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
    variants = {"plain": {}, "EAGLE3": eagle3(arguments.head), "NGRAM": {"speculative_algorithm": "NGRAM"}}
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


def step_milliseconds(engine: Engine, tokens: int) -> float:
    """For one user, after 512 tokens. A short run is subtracted from a long one, which leaves out the prefill."""
    rng, samples = random.Random(0), []

    def timed(count: int) -> tuple[float, int]:
        prompt, began = [rng.randrange(256, 4000) for _ in range(512)], time.perf_counter()
        reply = engine.generate(prompt, {"temperature": 0, "max_new_tokens": count, "ignore_eos": True})
        return time.perf_counter() - began, decode_steps(reply)

    timed(8)
    for _ in range(3):
        (short, few), (long, many) = timed(8), timed(8 + tokens)
        samples.append(1000 * (long - short) / (many - few))
    return statistics.median(samples)


def round_cost(arguments: argparse.Namespace) -> None:
    """A chain of 3 and its verification against a plain step, with random weights."""
    shape = SHAPES[arguments.round_cost] | {"torch_dtype": "bfloat16"}
    head_shape = shape | {"num_hidden_layers": 1, "draft_vocab_size": min(32000, shape["vocab_size"])}
    if shape["num_hidden_layers"] < 3:  # too few for the usual layers
        head_shape["eagle_aux_hidden_state_layer_ids"] = [0, 1]
    with tempfile.TemporaryDirectory() as scratch:
        model, head = Path(scratch, "model"), Path(scratch, "head")
        for folder, config in (model, shape), (head, head_shape):
            folder.mkdir()
            (folder / "config.json").write_text(json.dumps(config))
        common = {"load_format": "dummy", "skip_tokenizer_init": True} | arguments.settings
        chain = eagle3(head) | tree_flags("3,1,4") | {"disable_adaptive_speculation": True}
        result: Json = {"shape": arguments.round_cost}
        for name, flags in ("plain_step_ms", {}), ("round_ms", chain):
            with Engine(model, **common | flags) as engine:
                result |= {"device": device_name(engine), name: round(step_milliseconds(engine, arguments.tokens), 3)}
    print(json.dumps(result | {"ratio": round(result["round_ms"] / result["plain_step_ms"], 3)}))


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
    parser.add_argument("--round-cost", choices=SHAPES, help="time one round on this shape instead")
    arguments = parser.parse_args()
    if arguments.round_cost:
        round_cost(arguments)
    elif not arguments.head:
        parser.error("give MODEL and HEAD, or --round-cost")
    elif not compare(arguments):
        sys.exit(1)


if __name__ == "__main__":
    main()
