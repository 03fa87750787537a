"""Times concurrent requests of mixed lengths on a CPU: a Banyan server against one batched transformers generate.

Both sides are warmed up, decode greedily in float32, and ignore the end token. They never run at the same time.
"""

import argparse
import asyncio
import os
import random
import shlex
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import torch
import transformers

sys.path.insert(0, str(Path(__file__).parents[1] / "yardstick"))
from run import serving

PROMPT_TOKENS, OUTPUT_TOKENS = (16, 256), (16, 128)
WARM_UP_REQUESTS, WARM_UP_TOKENS = 4, 4


@dataclass(frozen=True)
class Job:
    prompt: list[int]
    max_tokens: int


def draw_jobs(count: int, vocab_size: int, rng: random.Random) -> list[Job]:
    """Random prompts share no prefix, so the cache has nothing to reuse."""
    return [
        Job(rng.choices(range(vocab_size), k=rng.randint(*PROMPT_TOKENS)), rng.randint(*OUTPUT_TOKENS))
        for _ in range(count)
    ]


async def ask_server(url: str, model: str, jobs: list[Job]) -> list[str]:
    async def ask(http: aiohttp.ClientSession, job: Job) -> str:
        body = {
            "model": model,
            "prompt": job.prompt,
            "max_tokens": job.max_tokens,
            "temperature": 0,
            "ignore_eos": True,
        }
        async with http.post("/v1/completions", json=body) as response:
            reply = await response.json()
        if response.status != 200 or reply["usage"]["completion_tokens"] != job.max_tokens:
            raise RuntimeError(f"asked for {job.max_tokens} tokens, and got {reply}")
        return reply["choices"][0]["text"]

    async with aiohttp.ClientSession(url, timeout=aiohttp.ClientTimeout(total=1800)) as http:
        return await asyncio.gather(*(ask(http, job) for job in jobs))


def time_banyan(model: str, warm_up: list[Job], jobs: list[Job]) -> tuple[float, list[str]]:
    python = shlex.quote(sys.executable)
    command = f"{python} -m server --model-path {shlex.quote(model)} --port {{port}} --device cpu --dtype float32"
    with tempfile.TemporaryDirectory() as logs, serving(command, Path(model), Path(logs, "log"), 300) as (url, _):
        asyncio.run(ask_server(url, model, warm_up))
        start = time.perf_counter()
        texts = asyncio.run(ask_server(url, model, jobs))
        return time.perf_counter() - start, texts


def time_transformers(model: str, warm_up: list[Job], jobs: list[Job]) -> tuple[float, list[str]]:
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    network.generation_config.eos_token_id = None
    tokenizer = transformers.AutoTokenizer.from_pretrained(model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    def generate(jobs: list[Job]) -> list[str]:
        batch = tokenizer.pad({"input_ids": [job.prompt for job in jobs]}, return_tensors="pt")
        longest = max(job.max_tokens for job in jobs)
        outputs = network.generate(**batch, max_new_tokens=longest, do_sample=False)[:, -longest:]
        return [tokenizer.decode(ids[: job.max_tokens], skip_special_tokens=True) for ids, job in zip(outputs, jobs)]

    generate(warm_up)
    start = time.perf_counter()
    texts = generate(jobs)
    return time.perf_counter() - start, texts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=int, default=16)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    rng, vocab_size = random.Random(args.seed), transformers.AutoConfig.from_pretrained(args.model).vocab_size
    jobs = draw_jobs(args.requests, vocab_size, rng)
    warm_up = [Job(job.prompt, WARM_UP_TOKENS) for job in draw_jobs(WARM_UP_REQUESTS, vocab_size, rng)]
    ours, our_texts = time_banyan(args.model, warm_up, jobs)
    theirs, their_texts = time_transformers(args.model, warm_up, jobs)

    prompts, outputs = sum(len(job.prompt) for job in jobs), sum(job.max_tokens for job in jobs)
    print(f"{args.model}: {len(jobs)} requests, {prompts:,} tokens in, {outputs:,} out")
    print(f"{os.cpu_count()} cores, torch {torch.__version__}, transformers {transformers.__version__}")
    print(f"Banyan        {ours:7.1f} s  {outputs / ours:7.1f} output tok/s  {theirs / ours:.2f}x")
    print(f"transformers  {theirs:7.1f} s  {outputs / theirs:7.1f} output tok/s")
    print(f"{sum(a == b for a, b in zip(our_texts, their_texts))} of {len(jobs)} answers are identical")


if __name__ == "__main__":
    main()
