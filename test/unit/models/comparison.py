"""Compares a checkpoint under the real scheduler and runner with transformers."""

import random
from dataclasses import replace

import torch

from banyan.protocol.messages import GenerateRequest, Logprobs, Sampling, Submit
from checkpoints import VOCAB_SIZE, load_reference
from runner.driving import configure, generate, tokens_of

ANSWER = 6


def logprob_errors(folder, dtype, reference=None, spread=lambda config: (config, None), **flags):
    """For each scored token, the largest error in the logprobs of the whole vocabulary.

    A prompt is scored in chunks and answered. Two more then find its first 32 tokens in the cache.
    `spread` gives the config and the runners of several ranks.
    """
    draw, everything = random.Random(0), tuple(range(VOCAB_SIZE))
    first, second, third = (draw.choices(everything, k=length) for length in (45, 20, 2))
    prompts = first, first[:32] + second, first[:32] + third
    requests = [
        GenerateRequest(i, prompt, Sampling(ANSWER, seed=i), logprobs=Logprobs(0, everything, None if i else 1))
        for i, prompt in enumerate(prompts)
    ]
    config = configure(folder, dtype, chunk=19, page_size=8, max_total_tokens=512, cuda_graph_max_bs=16)
    config = replace(config, model=replace(config.model, **flags))
    found, reference = [], reference or load_reference(folder)
    config, runners = spread(config)
    outputs = generate(config, requests, runners, in_turn(requests))
    elsewhere = len(runners or ()) > 1  # the second goes to idle ranks, which hold none of the first's KV
    assert [rows[0].opening.cached_tokens for rows in outputs] == [0, 0 if elsewhere else 32, 32]
    for request, rows in zip(requests, outputs):
        entries = (rows[0].opening.prompt_logprobs or []) + [entry for row in rows for entry in row.logprobs or []]
        with torch.no_grad():
            exact = reference(torch.tensor([request.token_ids + tokens_of(rows)[:-1]])).logits[0].log_softmax(-1)
        ours = torch.tensor([[logprob for _, logprob in entry.chosen] for entry in entries])
        found.append((ours - exact[-len(ours) :]).abs().amax(1))
    assert [len(errors) for errors in found] == [len(first) - 1 + ANSWER, ANSWER, ANSWER]
    return torch.cat(found)


def in_turn(requests):
    """The others arrive while the first is being answered."""
    return [[Submit(requests[:1])], *[[]] * 4, *([Submit([request])] for request in requests[1:])]
