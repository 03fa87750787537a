"""--logprobs-mode, against transformers' own logits processors. Rows of every mode share their steps."""

from dataclasses import replace

import pytest
import torch
import transformers

from banyan.protocol.messages import GenerateRequest, Logprobs, Sampling, Submit
from banyan.settings.config import SpeculationConfig
from checkpoints import load_reference, write_checkpoint
from runner.driving import configure, generate, tokens_of

PROMPT = [3, 4, 5, 6] * 4
FEW = dict.fromkeys(range(3, 7), 6.0)  # so that the output repeats itself, and drafts are accepted
SAMPLINGS = [
    {"temperature": 0.7},
    {"temperature": 0.7, "top_k": 5},
    {"temperature": 1.3, "top_p": 0.6},
    {"temperature": 0.9, "top_k": 30, "top_p": 0.8, "min_p": 0.2},
    {"temperature": 0.5, "repetition_penalty": 1.3, "logit_bias": FEW},
    {"temperature": 0.0, "repetition_penalty": 1.1, "logit_bias": FEW},
]
MODES = ["processed_logprobs", "processed_logits", "raw_logprobs", "raw_logits"]


def processed(logits, history, sampling):
    steps = [transformers.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty)]
    if sampling.temperature:
        steps.append(transformers.TemperatureLogitsWarper(sampling.temperature))
    if sampling.top_k:
        steps.append(transformers.TopKLogitsWarper(sampling.top_k))
    if sampling.top_p < 1:
        steps.append(transformers.TopPLogitsWarper(sampling.top_p))
    steps.append(transformers.MinPLogitsWarper(sampling.min_p))
    biased = logits.clone()
    for token, bias in sampling.logit_bias.items():
        biased[token] += bias
    return transformers.LogitsProcessorList(steps)(torch.tensor([history]), biased[None])[0]


def assert_record_is(record, logits, mode):
    expected = (logits if mode.endswith("logits") else logits.log_softmax(-1)).clamp(min=-9999)
    assert record.logprob == pytest.approx(expected[record.token_id].item(), abs=2e-4) and record.logprob > -9999
    assert [value for _, value in record.top] == pytest.approx(expected.topk(40).values.tolist(), abs=2e-4)
    assert dict(record.chosen) == pytest.approx({4: expected[4].item(), 200: expected[200].item()}, abs=2e-4)


@pytest.mark.parametrize("drafts", [None, "NGRAM"])
def test_each_mode_reports_what_transformers_computes(tmp_path, drafts):
    reference = load_reference(write_checkpoint(tmp_path)).requires_grad_(False)
    config = replace(configure(tmp_path), speculation=SpeculationConfig(drafts))
    cases = [(sampling, mode) for sampling in SAMPLINGS for mode in MODES]
    requests = [
        GenerateRequest(id, PROMPT, Sampling(12, seed=id, **sampling), logprobs=Logprobs(40, (4, 200), 12, mode))
        for id, (sampling, mode) in enumerate(cases)
    ]
    outputs = generate(config, requests, turns=[[Submit(requests)]])
    assert any(len(row.token_ids) > 1 for rows in outputs for row in rows) == bool(drafts)
    for request, rows in zip(requests, outputs):
        mode, text = request.logprobs.mode, PROMPT + tokens_of(rows)
        raw = reference(torch.tensor([text])).logits[0]
        records = [*rows[0].opening.prompt_logprobs, *(record for row in rows for record in row.logprobs)]
        assert [record.token_id for record in records] == text[12:]
        for position, record in enumerate(records, 12):
            logits = raw[position - 1]
            if mode.startswith("processed") and position >= len(PROMPT):
                logits = processed(logits, text[:position], request.sampling)
            assert_record_is(record, logits, mode)
