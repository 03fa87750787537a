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


@pytest.mark.parametrize("path", ["/v1/embeddings", "/encode", "/classify", "/v1/rerank"])
def test_model_that_generates_gives_no_vectors(server, path):
    body = {"query": "a", "documents": ["b"]} if path == "/v1/rerank" else {"input": "a", "text": "a"}
    status, reply = server.request(path, body)
    assert status == 400 and "--is-embedding" in reply["error"]["message"]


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
        ("/generate", {"text": "a", "input_embeds": [[0] * 64]}, "text"),
        ("/generate", {"input_embeds": []}, "input_embeds"),
        ("/generate", {"input_embeds": [[[0] * 64], []]}, "input_embeds"),
        ("/generate", {"input_embeds": [[0] * 64, [0] * 63]}, "input_embeds"),
        ("/generate", {"input_embeds": [[1e39] * 64]}, "input_embeds"),
        (
            "/generate",
            {"input_embeds": [[0] * 64], "return_logprob": True, "logprob_start_len": 0},
            "logprob_start_len",
        ),
        (
            "/generate",
            {"text": "a", "return_hidden_states": True, "sampling_params": {"n": 9, "max_new_tokens": 30000}},
            "return_hidden_states",
        ),
        ("/generate", {"text": "a", "custom_logit_processor": "os:system"}, "custom_logit_processor"),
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


def test_embeddings_stand_for_their_tokens_and_share_kv_only_with_their_equals(server, reference):
    def embed(*prompts):
        vectors = [reference.model.embed_tokens.weight[prompt].tolist() for prompt in prompts]
        replies = server.post("/generate", input_embeds=vectors, sampling_params=GREEDY)
        assert [reply["output_ids"] for reply in replies] == [continuation(reference, prompt) for prompt in prompts]
        return [reply["meta_info"]["cached_tokens"] for reply in replies]

    first, second, zeros = list(range(50, 91)), list(range(150, 191)), [0] * 41
    assert embed(first) == [0]
    reply = server.generate(zeros)
    assert (reply["output_ids"], reply["meta_info"]["cached_tokens"]) == (continuation(reference, zeros), 0)
    assert embed(second, first) == [0, 40]


def test_hidden_states_have_an_entry_for_each_output_token(server, reference):
    prompt = list(range(70, 110))
    output = server.generate(prompt)["output_ids"]
    expected = reference.model(torch.tensor([prompt + output[:-1]])).last_hidden_state[0]
    whole, other = server.generate([prompt, [1]], return_hidden_states=[True, False])
    streamed = server.stream("/generate", input_ids=prompt, sampling_params=GREEDY, return_hidden_states=True)[-1]
    for first, *rest in whole["meta_info"]["hidden_states"], streamed["meta_info"]["hidden_states"]:
        assert (len(first), len(rest)) == (40, 5)
        torch.testing.assert_close(torch.tensor(first + rest), expected, atol=1e-3, rtol=1e-3)
    assert "hidden_states" not in other["meta_info"]

    params = GREEDY | {"max_new_tokens": 50, "custom_params": {"step": 1}, "stop": "C"}  # 32 to 34 spell ABC
    stopped = server.generate([31], params, custom_logit_processor="up", return_hidden_states=True)
    assert (stopped["text"], len(stopped["meta_info"]["hidden_states"])) == ("AB", 3)


def test_processor_is_picked_by_name_on_each_route(server):
    settings = [GREEDY | {"custom_params": {"step": step}} for step in (2, 3)]
    replies = server.generate([[10], [10]], settings, custom_logit_processor=["up", None])
    assert replies[0]["output_ids"] == [12, 14, 16, 18, 20, 22]
    assert replies[1]["output_ids"] == server.generate([10])["output_ids"]
    fields = {"custom_logit_processor": "up", "custom_params": {"step": 1}, "max_tokens": 3}
    assert server.post("/v1/completions", prompt=[31], **fields)["choices"][0]["text"] == "ABC"


@pytest.mark.parametrize(("fault", "status"), [("value", 400), ("crash", 500)])
def test_processor_that_raises_is_an_error_of_its_request(server, fault, status):
    params = GREEDY | {"custom_params": {"fault": fault, "after": 2}}
    body = {"input_ids": [1], "sampling_params": params, "custom_logit_processor": "faulty"}
    found, error = server.request("/generate", body)
    assert found == status and "on purpose" in error["message"]
    assert "on purpose" in server.stream("/generate", **body)[-1]["error"]["message"]
    assert len(server.generate([1])["output_ids"]) == 6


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
