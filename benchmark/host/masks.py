#!/usr/bin/env python3
"""Times a step's grammar work: every row takes a token of a JSON document, and gets its next mask."""

import argparse
import json
import random
import statistics
import time
from queue import SimpleQueue

from llguidance import LLMatcher

from banyan.grammar.compiler import load_vocabulary
from banyan.grammar.masks import Grammars
from banyan.grammar.matcher import GrammarMatcher
from banyan.protocol.messages import Constraint
from banyan.settings.config import ModelConfig
from banyan.text.tokenizer import Tokenizer

PHRASES = [
    "a tree that drops roots from its branches",
    "the largest canopy in the garden",
    "planted beside the river long before the town was built",
    "shade for a market of many stalls",
]
RANDOM = random.Random(0)


def schema(string: dict[str, object]) -> dict[str, object]:
    fields = {"note": string, "age": {"type": "integer"}, "kind": {"enum": ["fig", "oak"]}}
    record = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    return {"type": "array", "items": record}


def document() -> str:
    return json.dumps(
        [{"note": RANDOM.choice(PHRASES), "age": RANDOM.randrange(900), "kind": "fig"} for _ in range(12)]
    )


def steps(grammars: Grammars, matchers: list[GrammarMatcher], outputs: list[list[int]]) -> list[float]:
    seconds = []
    grammars.masks(matchers)
    for tokens in list(zip(*outputs))[:-1]:
        began = time.perf_counter()
        ends = [matcher.advance(token) for matcher, token in zip(matchers, tokens)]
        grammars.masks(matchers)
        seconds.append(time.perf_counter() - began)
        assert not any(ends)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a checkpoint folder or hub id; only its tokenizer is read")
    parser.add_argument("--rows", type=int, default=64)
    args = parser.parse_args()

    began = time.perf_counter()
    tokenizer = Tokenizer.load(ModelConfig(args.model))
    vocabulary = load_vocabulary(tokenizer, 0)
    print(f"A vocabulary of {vocabulary.vocab_size:,} tokens loads in {time.perf_counter() - began:.2f} s")

    woken: SimpleQueue[None] = SimpleQueue()
    grammars = Grammars(lambda: vocabulary, vocabulary.vocab_size, lambda: woken.put(None))
    for name, limit in ("free strings", {}), ("strings with maxLength", {"maxLength": 60}):
        constraint = Constraint(LLMatcher.grammar_from_json_schema(schema({"type": "string", **limit})))
        for row in range(args.rows):
            grammars.prepare(row, constraint, frozenset(tokenizer.eos_token_ids))
            woken.get()
        matchers = [matcher for _, matcher in grammars.take_prepared()]
        seconds = steps(grammars, matchers, [tokenizer.encode(document(), False) for _ in matchers])
        median, worst = statistics.median(seconds) * 1e3, max(seconds) * 1e3
        print(f"{args.rows} rows, {name}: median {median:.2f} ms a step, worst {worst:.2f} ms")


if __name__ == "__main__":
    main()
