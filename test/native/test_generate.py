import shutil

import pytest
import torch
from transformers import AutoTokenizer

from native_support import GREEDY, Native, continuation


@pytest.fixture(scope="module")
def bare(model, tmp_path_factory):
    """A server whose checkpoint has no tokenizer, and whose other flags for /generate are turned the other way."""
    folder = shutil.copytree(model, tmp_path_factory.mktemp("bare") / "model", ignore=shutil.ignore_patterns("tok*"))
    flags = ("--skip-tokenizer-init", "--allow-auto-truncate", "--incremental-streaming-output", "--context-length", 32)
    preferred = ("--preferred-sampling-params", '{"temperature": 0, "max_new_tokens": 3}')
    with Native(folder, "--device", "cpu", "--max-total-tokens", 1024, *flags, *preferred) as server:
        yield server


def test_scores_are_next_token_probabilities(server, model, reference):
    tokenizer, labels, items = AutoTokenizer.from_pretrained(model), [40, 7, 300], [" the tide", "", " a port"]
    for item_first in False, True:
        prompts = tokenizer([item + "hello" if item_first else "hello" + item for item in items]).input_ids
        logits = torch.stack([reference(torch.tensor([ids])).logits[0, -1] for ids in prompts])
        body = {"query": "hello", "items": items, "label_token_ids": labels, "item_first": item_first}
        plain, among = server.post("/v1/score", **body), server.post("/v1/score", **body, apply_softmax=True)
        torch.testing.assert_close(torch.tensor(plain["scores"]), logits.softmax(-1)[:, labels], rtol=1e-3, atol=0)
        torch.testing.assert_close(torch.tensor(among["scores"]), logits[:, labels].softmax(-1), rtol=1e-3, atol=0)
        assert plain["usage"]["prompt_tokens"] == sum(map(len, prompts))


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/v1/score", {"query": "a", "items": [[1]], "label_token_ids": [1]}, "items"),
        ("/v1/score", {"query": "a", "items": [], "label_token_ids": [1]}, "items"),
        ("/v1/score", {"query": "a", "items": "b", "label_token_ids": []}, "label_token_ids"),
        ("/v1/score", {"query": "a", "items": "b", "label_token_ids": [320]}, "label_token_ids"),
        ("/generate", {"text": "a", "session_params": {"rid": "a"}}, "session_params.id"),
        ("/generate", {"text": "a", "session_params": {"id": "a"}, "sampling_params": {"n": 2}}, "sampling_params.n"),
    ],
)
def test_bad_field_is_named(server, path, body, param):
    status, error = server.request(path, body)
    assert (status, error["param"]) == (400, param)


def test_both_salts_keep_caches_apart(server):
    salts = [{"cache_salt": "a"}, {"extra_key": "a"}, {"cache_salt": "a", "extra_key": "b"}, {"extra_key": "a"}]
    assert [server.generate([8] * 9, **salt)["meta_info"]["cached_tokens"] for salt in salts] == [0, 0, 0, 8]


def test_info_has_what_routers_read_and_no_key(server, model):
    for path in "/model_info", "/get_model_info":
        info = server.request(path)[1]
        assert (info["model_path"], info["architectures"]) == (str(model), ["LlamaForCausalLM"])
    info = server.request("/get_server_info")[1]
    assert (info["max_total_num_tokens"], info["max_req_input_len"], info["page_size"]) == (65536, 32767, 4)
    assert info["admin_api_key"] is None and "admin-key" not in str(info)


def test_without_a_tokenizer_ids_go_in_and_ids_come_out(bare, reference):
    reply = bare.generate([1, 2, 3], {})
    assert reply["output_ids"] == continuation(reference, [1, 2, 3], 3) and "text" not in reply
    refused = [
        ("/generate", {"text": "a"}),
        ("/generate", {"input_ids": [1], "sampling_params": {"stop": "a"}}),
        ("/generate", {"input_ids": [1], "sampling_params": {"regex": "a"}}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}),
        ("/tokenize", {"prompt": "a"}),
        ("/detokenize", {"tokens": [1]}),
    ]
    for path, body in refused:
        status, error = bare.request(path, body)
        assert status == 400 and "--skip-tokenizer-init" in error["message"]


def test_long_request_loses_output_first_and_then_the_end_of_its_prompt(bare, reference):
    prompt, params = list(range(100)), GREEDY | {"min_new_tokens": 6}
    assert bare.generate(prompt[:30], params)["output_ids"] == continuation(reference, prompt[:30], 2)
    assert bare.generate(prompt, params)["output_ids"] == continuation(reference, prompt[:31], 1)
    assert bare.request("/v1/score", {"query": prompt, "items": [1], "label_token_ids": [1]})[0] == 400


def test_increments_add_up_to_the_whole_reply(bare):
    fields = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2}
    params = GREEDY | {"max_new_tokens": 25}
    whole = bare.generate([1, 2, 3], params, **fields)
    chunks = bare.stream("/generate", input_ids=[1, 2, 3], sampling_params=params, **fields)
    assert len(chunks) > 1 and chunks[-1]["meta_info"]["completion_tokens"] == 25
    assert [i for chunk in chunks for i in chunk["output_ids"]] == whole["output_ids"]
    for key in "input_token_logprobs", "output_token_logprobs", "output_top_logprobs":
        assert [entry for chunk in chunks for entry in chunk["meta_info"][key]] == whole["meta_info"][key]
