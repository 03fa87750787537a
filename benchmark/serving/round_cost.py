"""What a round of 3 drafts and their verification costs, in plain steps. speculation.py --round-cost runs this.

The weights are random, so acceptance cannot be measured: the speed that is printed is a projection. A shape that has a
built-in draft layer drafts with that, and any other with an EAGLE-3 head of 32,000 tokens. Requests sample, so that a
round's tokens differ and spread over the experts. Beside each figure stands what the scheduler's cost model expects of
an H100.
"""

import argparse
import asyncio
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch

from banyan import Engine
from banyan.check.memory import RankMemory
from banyan.protocol.step_cost import Decodes, StepCosts
from banyan.runner.outputs.draft_costs import drafter_traits
from banyan.settings.command_line import config_from_settings

sys.path.insert(0, str(Path(__file__).parents[1] / "yardstick"))
from shapes import BYTE_TOKENS, shape  # noqa: E402
from workloads import WORKLOADS, Writer  # noqa: E402

Json = dict[str, Any]

LOADS = ["single", "coding", "agents"]  # of the yardstick's workloads
DRAFTS = 3
CHAIN = {
    "speculative_num_steps": DRAFTS,
    "speculative_eagle_topk": 1,
    "speculative_num_draft_tokens": DRAFTS + 1,
    "disable_adaptive_speculation": True,
}
CONTEXT = 65536
UNQUANTIZED = ["mtp.fc", "in_proj_a", "in_proj_b"]  # in Qwen's FP8 checkpoints
SHORT_ANSWER = 16  # tokens


class Load(NamedTuple):
    """Every user of a workload decodes at once, after its first turn's prompt."""

    prompts: list[list[int]]
    shared: int  # tokens that lead them all

    @classmethod
    def of(cls, name: str, context_share: float) -> "Load":
        workload = WORKLOADS[name](Writer([str(token) for token in range(BYTE_TOKENS, 4000)], seed=name))

        def tokens(text: str) -> list[int]:
            words = text.split()
            return list(map(int, words[: round(context_share * len(words))]))

        system = tokens(workload.system)
        return cls([system + tokens(user.history + user.turns[0].text) for user in workload.users], len(system))

    @property
    def decodes(self) -> Decodes:
        rows = len(self.prompts)
        keys = sum(map(len, self.prompts))
        return Decodes(rows, keys, distinct_keys=keys - (rows - 1) * self.shared)


def decode_steps(reply: Json) -> int:
    """Verifications, and the steps that gave one token without drafts. The first token is the prefill's."""
    meta = reply["meta_info"]
    verifications = meta.get("spec_verify_ct", 0)
    return meta["completion_tokens"] - 1 - round(verifications * (meta.get("spec_accept_length", 1) - 1))


def time_first_to_end(engine: Engine, load: Load, tokens: int) -> tuple[float, int]:
    """The seconds and the steps of the user who ends first, and so has had all the others beside it throughout."""
    ends = []

    async def user(prompt: list[int], began: float) -> None:
        reply = await engine.async_generate(prompt, {"temperature": 1, "max_new_tokens": tokens, "ignore_eos": True})
        ends.append((time.perf_counter() - began, decode_steps(reply)))

    async def everyone() -> None:
        began = time.perf_counter()
        await asyncio.gather(*(user(prompt, began) for prompt in load.prompts))

    asyncio.run(everyone())
    return ends[0]


def step_milliseconds(engine: Engine, load: Load, tokens: int) -> float:
    """With the prompts cached. A short run is subtracted from a long one, which leaves out the admissions."""
    time_first_to_end(engine, load, SHORT_ANSWER)
    samples = []
    for _ in range(3):
        short_seconds, few_steps = time_first_to_end(engine, load, SHORT_ANSWER)
        long_seconds, many_steps = time_first_to_end(engine, load, SHORT_ANSWER + tokens)
        samples.append(1000 * (long_seconds - short_seconds) / (many_steps - few_steps))
    return statistics.median(samples)


def write_config(folder: Path, config: Json) -> str:
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def write_model(scratch: Path, name: str, layers: int | None) -> tuple[Json, Json]:
    """The settings that serve the shape, and those that add its drafter."""
    config = shape(name, layers) | {"torch_dtype": "bfloat16"}
    has_draft_layer = config["model_type"].startswith("qwen3_5")
    if has_draft_layer:
        config["quantization_config"] = config["quantization_config"] | {"modules_to_not_convert": UNQUANTIZED}
    model = {
        "model_path": write_config(scratch / "model", config),
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "context_length": min(CONTEXT, config["max_position_embeddings"]),
    }
    if has_draft_layer:
        return model, CHAIN | {"speculative_algorithm": "NEXTN"}

    head = {key: config[key] for key in ("vocab_size", "hidden_size", "num_attention_heads", "num_key_value_heads")}
    head |= {
        "num_hidden_layers": 1,
        "head_dim": config.get("head_dim"),
        "intermediate_size": config["intermediate_size"],
        "draft_vocab_size": min(32000, config["vocab_size"]),
    }
    if config["num_hidden_layers"] < 3:  # too few for the usual layers
        head["eagle_aux_hidden_state_layer_ids"] = [0, 1]
    head_path = write_config(scratch / "head", head)
    return model, CHAIN | {"speculative_algorithm": "EAGLE3", "speculative_draft_model_path": head_path}


def modelled_costs(settings: Json) -> StepCosts:
    gpu = torch.device("cuda")
    rank = RankMemory.of(config_from_settings(settings), 0, gpu)
    return drafter_traits(rank.loaded, rank.layout.dtypes, gpu).costs


def expected(costs: StepCosts, decodes: Decodes) -> Json:
    drafts = DRAFTS * decodes.rows
    plain = costs.model(decodes)
    whole_round = costs.model(decodes, drafts) + costs.drafting(decodes, drafts, DRAFTS, 1) + costs.searching(decodes)
    idle_head = costs.drafting(decodes, drafts=0, depth=0, width=0)
    return {
        "plain_step_ms": round(1000 * plain, 2),
        "ratio": round(whole_round / plain, 2),
        "ratio_without_drafts": round(1 + idle_head / plain, 3),
    }


def projection(users: int, plain_ms: float, round_ms: float, accept_length: float) -> Json:
    return {
        "if_accept_length_were": accept_length,
        "decode_tokens_per_s": round(1000 * users * accept_length / round_ms),
        "times_plain": round(accept_length * plain_ms / round_ms, 2),
    }


def report_round_cost(name: str, arguments: argparse.Namespace) -> None:
    """Prints a line of JSON for each load."""
    loads = {load: Load.of(load, arguments.context_share) for load in arguments.loads}
    timings: dict[str, Json] = {load: {} for load in loads}
    with tempfile.TemporaryDirectory() as scratch:
        model, drafter = write_model(Path(scratch), name, arguments.layers)
        plain = model | arguments.settings | {"speculative_algorithm": "NONE"}
        drafting = model | drafter | arguments.settings
        costs = modelled_costs(drafting)
        timed = {} if arguments.no_timing else {"plain_step_ms": plain, "round_ms": drafting}
        for figure, settings in timed.items():
            with Engine(**settings) as engine:
                for load, timing in timings.items():
                    timing["device"] = engine.server_info()["device"]
                    timing[figure] = round(step_milliseconds(engine, loads[load], arguments.tokens), 3)

    for load, timing in timings.items():
        decodes = loads[load].decodes
        line = {"shape": name, "layers": shape(name, arguments.layers)["num_hidden_layers"], "load": load}
        if timing:
            plain_ms = timing["plain_step_ms"]
            round_ms = timing["round_ms"]
            line["measured"] = timing | {"ratio": round(round_ms / plain_ms, 3)}
            line["projection"] = projection(decodes.rows, plain_ms, round_ms, arguments.accept_length)
        print(json.dumps(line | {"cost_model_of_h100": expected(costs, decodes)}), flush=True)
