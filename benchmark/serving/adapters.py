#!/usr/bin/env python3
"""Runs the yardstick's `chat` with its users spread over random adapters on every product, and on the base alone.

python benchmark/serving/adapters.py llama-8b
"""

import argparse
import itertools
import json
import multiprocessing
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

YARDSTICK = Path(__file__).parents[1] / "yardstick"
sys.path.insert(0, str(YARDSTICK))
from clients import _send_share  # noqa: E402
from run import serving, summarize  # noqa: E402
from shapes import SHAPES, words  # noqa: E402
from workloads import WORKLOADS, Workload, Writer  # noqa: E402

PATIENCE_SECONDS = 300  # for a start, and for a workload


def write_adapter(folder: Path, shape: str, rank: int, seed: int) -> None:
    """In PEFT's format. Its term is about a tenth of a product's input in size."""
    config, draw, tensors = SHAPES[shape], np.random.default_rng(seed), {}
    hidden, width = config["hidden_size"], config["intermediate_size"]
    queries, keys = (config[heads] * config["head_dim"] for heads in ("num_attention_heads", "num_key_value_heads"))
    modules = {"self_attn.q_proj": (queries, hidden), "self_attn.o_proj": (hidden, queries)}
    modules |= dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (keys, hidden))
    if "num_experts" not in config:
        modules |= dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (width, hidden)) | {"mlp.down_proj": (hidden, width)}
    for layer, (module, (outputs, inputs)) in itertools.product(range(config["num_hidden_layers"]), modules.items()):
        for factor, size, gain in ("A", (rank, inputs), 1), ("B", (outputs, rank), 0.1):
            values = draw.standard_normal(size, np.float32) * gain * size[1] ** -0.5
            tensors[f"base_model.model.model.layers.{layer}.{module}.lora_{factor}.weight"] = values
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    targets = [module.partition(".")[2] for module in modules]
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(settings))


def measure(workload: Workload, url: str, models: list[str]) -> float:
    """Output tokens a second. The users are dealt among the models, each of which has a client process."""
    shares = [replace(workload, users=workload.users[i :: len(models)]) for i in range(len(models))]
    start = time.monotonic() + 0.3
    jobs = [(share, url, model, start, PATIENCE_SECONDS) for share, model in zip(shares, models)]
    with multiprocessing.get_context("fork").Pool(len(models)) as pool:
        done = pool.starmap(_send_share, jobs, chunksize=1)
    return summarize(workload, list(itertools.chain.from_iterable(done)), 0)["output_tok_s"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--adapters", type=int, default=8)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--users", type=int, help="fewer than the workload's, for a quick trial")
    parser.add_argument("--flags", default="", help="more flags for both servers")
    parser.add_argument("--one-server", action="store_true", help="run the base on the server that has the adapters")
    parser.add_argument("--workdir", type=Path, default=Path("/tmp/yardstick"))
    args = parser.parse_args()

    checkpoint, vocabulary = args.workdir / args.shape, words(SHAPES[args.shape])
    if not (checkpoint / "config.json").exists():
        subprocess.run([sys.executable, YARDSTICK / "checkpoints.py", args.shape, checkpoint], check=True)
    folders = {f"adapter-{i}": args.workdir / f"{args.shape}-adapter-{i}" for i in range(args.adapters)}
    for seed, folder in enumerate(folders.values()):
        write_adapter(folder, args.shape, args.rank, seed)
    command = f"{sys.executable} -m server --model-path {{model}} --port {{port}} --context-length 32768 {args.flags}"
    lora = " --lora-paths " + " ".join(f"{name}={folder}" for name, folder in folders.items())

    def chat(url: str, models: list[str]) -> float:
        warm, timed = (WORKLOADS["chat"](Writer(vocabulary, seed)) for seed in ("warm chat", "0 chat"))
        measure(replace(warm, users=warm.users[: args.users]).warm_up(), url, models)
        return measure(replace(timed, users=timed.users[: args.users]), url, models)

    plain, log = [str(checkpoint)] * len(folders), args.workdir / "server.log"
    with serving(command + lora, checkpoint, log, PATIENCE_SECONDS) as (url, start_up):
        adapted = chat(url, list(folders))
        print(f"With adapters: {adapted:.0f} tok/s, after a start of {start_up:.1f} s", flush=True)
        base = chat(url, plain) if args.one_server else None
    if base is None:
        with serving(command, checkpoint, log, PATIENCE_SECONDS) as (url, _):
            base = chat(url, plain)
    print(f"chat, {args.adapters} adapters of rank {args.rank}: {adapted / base:.1%} of the base's {base:.0f} tok/s")


if __name__ == "__main__":
    main()
