"""Completions, chat and /generate on a random model, through the whole server."""

import json

import jsonschema
import pytest
import torch
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types import Completion
from openai.types.chat import ChatCompletion
from transformers import AutoTokenizer

from checkpoints import EOS_ID, VOCAB_SIZE, load_reference

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
PROMPT = "The tide at the port rose to the stones"
HELLO = [{"role": "user", "content": "Say hello"}]
GREEDY = {"temperature": 0, "ignore_eos": True}
SCHEMA = {
    "type": "object",
    "properties": {"port": {"enum": ["Oslo", "Tromsø"]}, "high": {"type": "boolean"}},
    "required": ["port", "high"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("tide", "moon")]


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return AutoTokenizer.from_pretrained(tiny_model)


@pytest.fixture(scope="module")
def reference(tiny_model):
    return load_reference(tiny_model).requires_grad_(False)


def complete(server, **fields):
    return server.post(COMPLETIONS, **{"prompt": PROMPT, "return_token_ids": True} | fields)["choices"][0]


def scores(reference, ids):
    return reference(torch.tensor([ids])).logits[0].log_softmax(-1)


def test_models_and_health(tiny):
    client = tiny.openai()
    assert [model.id for model in client.models.list()] == ["org/tiny"]
    assert client.models.retrieve("org/tiny").max_model_len == 30000  # the pool, which is smaller than the context
    assert tiny.request("/v1/models/other")[1]["error"]["code"] == "model_not_found"
    assert tiny.request("/health")[0] == 200


def test_openapi_document_describes_the_bodies(tiny):
    document = tiny.request("/openapi.json")[1]
    name = document["paths"][CHAT]["post"]["requestBody"]["content"]["application/json"]["schema"]["$ref"]
    assert document["components"]["schemas"][name.rpartition("/")[2]]["required"] == ["messages"]


def test_prompt_list_with_n_numbers_its_choices_and_counts_each_prompt_once(tiny):
    reply = tiny.post(COMPLETIONS, prompt=[[1, 2, 3], [4, 5]], n=2, seed=0, ignore_eos=True, return_token_ids=True)
    choices = Completion.model_validate(reply).choices
    assert [(c.index, c.prompt_token_ids[0], c.finish_reason) for c in choices] == [
        (index, first, "length") for index, first in enumerate([1, 1, 4, 4])
    ]
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (5, 4 * 16)
    assert choices[0].token_ids != choices[1].token_ids
    assert choices[2].token_ids == complete(tiny, prompt=[4, 5], seed=0, ignore_eos=True)["token_ids"]


def test_seed_gives_one_text_on_every_route_and_no_seed_varies(tiny):
    chat = tiny.post(CHAT, messages=HELLO, seed=0, max_tokens=16, return_token_ids=True)["choices"][0]
    prompt, params = chat["prompt_token_ids"], {"sampling_seed": 0, "max_new_tokens": 16}
    assert complete(tiny, prompt=prompt, seed=0)["token_ids"] == chat["token_ids"]
    assert tiny.post("/generate", input_ids=prompt, sampling_params=params)["output_ids"] == chat["token_ids"]
    assert complete(tiny, ignore_eos=True)["token_ids"] != complete(tiny, ignore_eos=True)["token_ids"]


@pytest.mark.parametrize("narrow", [{"temperature": 1e-30}, {"top_k": 1}, {"top_p": 0.001}, {"min_p": 1}])
def test_narrowest_setting_is_greedy(tiny, narrow):
    assert complete(tiny, ignore_eos=True, **narrow)["token_ids"] == complete(tiny, **GREEDY)["token_ids"]


@pytest.mark.parametrize("name", ["frequency_penalty", "presence_penalty", "repetition_penalty"])
def test_penalty_follows_its_definition(tiny, reference, name):
    reply = complete(tiny, max_tokens=40, **GREEDY, **{name: 1.5})
    prompt, output = reply["prompt_token_ids"], reply["token_ids"]
    for position, logits in enumerate(reference(torch.tensor([prompt + output[:-1]])).logits[0, len(prompt) - 1 :]):
        counts = torch.bincount(torch.tensor(output[:position], dtype=torch.long), minlength=VOCAB_SIZE)
        if name == "repetition_penalty":
            seen = list({*prompt, *output[:position]})
            logits[seen] = torch.where(logits[seen] > 0, logits[seen] / 1.5, logits[seen] * 1.5)
        else:
            logits -= 1.5 * (counts if name == "frequency_penalty" else counts > 0)
        assert logits.argmax() == output[position]
    assert output != complete(tiny, max_tokens=40, **GREEDY)["token_ids"]


def test_eos_stops_unless_it_is_ignored_or_too_early(tiny):
    eager = {"logit_bias": {str(EOS_ID): 100}}
    stopped = complete(tiny, **eager)
    assert (stopped["text"], stopped["finish_reason"], stopped["matched_stop"]) == ("", "stop", EOS_ID)
    assert complete(tiny, **eager, min_tokens=3)["token_ids"].index(EOS_ID) == 3
    assert complete(tiny, **eager, ignore_eos=True, max_tokens=2, skip_special_tokens=False)["text"] == "<|im_end|>" * 2


@pytest.mark.parametrize(("keep", "text"), [({}, ""), ({"no_stop_trim": True}, "xxx")])
def test_stop_string_ends_the_request_and_overshoot_is_not_billed(tiny, tokenizer, keep, text):
    bias = {str(tokenizer.encode("x")[0]): 100}
    reply = tiny.post(COMPLETIONS, prompt=PROMPT, logit_bias=bias, stop="xxx", max_tokens=20000, **keep)
    assert (reply["choices"][0]["text"], reply["choices"][0]["matched_stop"]) == (text, "xxx")
    assert reply["usage"]["completion_tokens"] == 3


def test_stop_token_id_ends_the_request(tiny):
    free = complete(tiny, **GREEDY)["token_ids"]
    assert complete(tiny, **GREEDY, stop_token_ids=[free[4]])["token_ids"] == free[: free.index(free[4]) + 1]


@pytest.mark.parametrize("max_tokens", [0, 4])
def test_echoed_logprobs_equal_transformers_even_when_the_prompt_is_cached(tiny, reference, max_tokens):
    complete(tiny)
    reply = complete(tiny, echo=True, logprobs=3, max_tokens=max_tokens, top_k=1, ignore_eos=True)
    ids, table = reply["prompt_token_ids"] + reply["token_ids"], reply["logprobs"]
    expected = scores(reference, ids[:-1])
    assert reply["text"].startswith(PROMPT) and table["token_logprobs"][0] is table["top_logprobs"][0] is None
    assert table["token_logprobs"][1:] == pytest.approx(expected[range(len(ids) - 1), ids[1:]].tolist(), abs=1e-4)
    for top, row in zip(table["top_logprobs"][1:], expected, strict=True):
        assert list(top.values())[:3] == pytest.approx(row.topk(3).values.tolist(), abs=1e-4)
    for token, offset in list(zip(table["tokens"], table["text_offset"]))[: len(reply["prompt_token_ids"])]:
        assert PROMPT.startswith(token, offset)


@pytest.mark.filterwarnings("ignore:deprecated")
def test_streamed_completions_join_to_the_whole_reply(tiny):
    fields = {"model": "", "prompt": [PROMPT, "雪"], "n": 2, "seed": 3, "echo": True, "logprobs": 1}
    whole = tiny.openai().completions.create(**fields)
    *chunks, last = tiny.openai().completions.create(**fields, stream=True, stream_options={"include_usage": True})
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [token for part in parts for token in part.logprobs.tokens] == choice.logprobs.tokens
        assert [offset for part in parts for offset in part.logprobs.text_offset] == choice.logprobs.text_offset
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
    assert (last.choices, last.usage) == ([], whole.usage)


def test_stream_interval_and_continuous_usage(tiny):
    options = {"stream_interval": 8, "stream_options": {"continuous_usage_stats": True}}
    chunks = tiny.stream(COMPLETIONS, prompt=PROMPT, max_tokens=40, return_token_ids=True, **GREEDY, **options)
    sizes = [len(chunk["choices"][0]["token_ids"]) for chunk in chunks]
    assert all(size >= 8 for size in sizes[:-1]) and sum(sizes) == 40
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == torch.tensor(sizes).cumsum(0).tolist()


def test_accumulated_chat_stream_equals_the_whole_reply(tiny):
    fields = {"model": "", "messages": HELLO, "n": 2, "seed": 1, "max_tokens": 30, "logprobs": True, "top_logprobs": 2}
    whole, state = ChatCompletion.model_validate(tiny.post(CHAT, **fields)), ChatCompletionStreamState()
    for chunk in tiny.openai().chat.completions.create(**fields, stream=True):
        state.handle_chunk(chunk)
    for streamed, choice in zip(state.current_completion_snapshot.choices, whole.choices, strict=True):
        assert (streamed.message.content, streamed.finish_reason) == (choice.message.content, choice.finish_reason)
        for ours, theirs in zip(streamed.logprobs.content, choice.logprobs.content, strict=True):
            assert (ours.bytes, len(ours.top_logprobs)) == (theirs.bytes, 2)
            assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-4)


def test_logprob_bytes_join_to_a_character_that_a_grammar_forced(tiny):
    [choice] = tiny.post(CHAT, messages=HELLO, regex="🧭", logprobs=True)["choices"]
    assert choice["message"]["content"] == "🧭"
    assert [byte for token in choice["logprobs"]["content"][:4] for byte in token["bytes"]] == [240, 159, 167, 173]


def test_chat_prompt_has_the_ids_of_the_reference_template(tiny, tokenizer):
    plain = [{"role": "system", "content": "Be brief"}, *HELLO, {"role": "assistant", "content": "Hel"}]
    shaped = [{"role": "developer", "content": [{"type": "text", "text": "Be brief"}]}, *HELLO]
    shaped.append({"role": "assistant", "content": "Hel", "tool_calls": [], "refusal": None})
    for mode in "add_generation_prompt", "continue_final_message":
        expected = tokenizer.apply_chat_template(plain, return_dict=False, **{mode: True})
        reply = tiny.post(CHAT, messages=shaped, max_tokens=1, return_token_ids=True, **{mode: True})
        assert reply["choices"][0]["prompt_token_ids"] == expected
        assert tiny.post("/tokenize", messages=shaped, **{mode: True})["tokens"] == expected


def test_tokenize_and_detokenize(tiny, tokenizer):
    texts = [PROMPT, "雪<|im_end|>"]
    ids = [tokenizer.encode(text) for text in texts]
    assert tiny.post("/tokenize", prompt=PROMPT) == {"tokens": ids[0], "count": len(ids[0]), "max_model_len": 30000}
    assert tiny.post("/v1/tokenize", prompt=texts)["tokens"] == ids
    assert tiny.post("/detokenize", tokens=ids, skip_special_tokens=False)["text"] == texts
    assert tiny.post("/detokenize", tokens=ids[1])["text"] == "雪"


@pytest.mark.parametrize(
    "spelling",
    [
        {"response_format": {"type": "json_schema", "json_schema": {"name": "tide", "schema": SCHEMA}}},
        {"json_schema": json.dumps(SCHEMA)},
        {"structured_outputs": {"json": SCHEMA, "disable_any_whitespace": True}},
        {"guided_json": SCHEMA},
    ],
)
def test_schema_is_enforced_in_every_spelling(tiny, spelling):
    chat = tiny.post(CHAT, messages=HELLO, seed=0, max_tokens=300, **spelling)["choices"][0]["message"]["content"]
    for text in chat, complete(tiny, seed=0, max_tokens=300, **spelling)["text"]:
        jsonschema.validate(json.loads(text), SCHEMA)
        assert "structured_outputs" not in spelling or " " not in text


@pytest.mark.parametrize(
    "spelling",
    [
        {"regex": "yes|no"},
        {"ebnf": 'root ::= "yes" | "no"'},
        {"guided_choice": ["yes", "no"]},
        {"structured_outputs": {"regex": "yes|no"}},
        {"structured_outputs": {"choice": ["yes", "no"]}},
        {"structured_outputs": {"grammar": 'root ::= "yes" | "no"'}},
    ],
)
def test_regex_grammar_and_choice_are_enforced_on_every_route(tiny, spelling):
    assert tiny.post(CHAT, messages=HELLO, **spelling)["choices"][0]["message"]["content"] in ("yes", "no")
    assert complete(tiny, **spelling)["text"] in ("yes", "no")
    assert tiny.post("/generate", text=PROMPT, sampling_params=spelling)["text"] in ("yes", "no")


def test_json_mode_opens_an_object(tiny):
    reply = tiny.post(CHAT, messages=HELLO, response_format={"type": "json_object"}, max_tokens=8, seed=0)
    assert reply["choices"][0]["message"]["content"].lstrip().startswith("{")


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ("required", ("tide", "moon")),
        ({"type": "function", "function": {"name": "moon"}}, ("moon",)),
        ({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[:1]}}, ("tide",)),
    ],
)
def test_tool_choice_makes_even_a_random_model_call(tiny, choice, names):
    fields = {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False, "n": 3, "seed": 0, "max_tokens": 400}
    for reply in tiny.openai().chat.completions.create(model="", messages=HELLO, **fields).choices:
        [call] = reply.message.tool_calls
        assert reply.finish_reason == "tool_calls" and call.function.name in names
        jsonschema.validate(json.loads(call.function.arguments), SCHEMA)


def test_generate_takes_a_batch_with_settings_for_each_prompt(tiny):
    params = [GREEDY | {"max_new_tokens": 3}, GREEDY]
    first, second = tiny.post("/generate", text=[PROMPT, "a"], sampling_params=params, rid=["same", "same"])
    assert first["text"] == complete(tiny, max_tokens=3, **GREEDY)["text"]
    assert first["meta_info"]["finish_reason"] == {"type": "length", "length": 3}
    assert (second["meta_info"]["id"], second["meta_info"]["completion_tokens"]) == ("same", 128)


def test_generate_streams_cumulatively(tiny):
    body = {"input_ids": [5, 6, 7], "sampling_params": GREEDY | {"max_new_tokens": 20}}
    whole, chunks = tiny.post("/generate", **body), tiny.stream("/generate", **body)
    assert (chunks[-1]["text"], chunks[-1]["output_ids"]) == (whole["text"], whole["output_ids"])
    assert all(whole["text"].startswith(c["text"]) and not c["meta_info"]["finish_reason"] for c in chunks[:-1])


def test_generate_scores_the_prompt_and_chosen_ids(tiny, reference):
    asked = {"return_logprob": True, "logprob_start_len": 2, "top_logprobs_num": 2, "token_ids_logprob": [9]}
    reply = tiny.post("/generate", input_ids=[5, 6, 7, 8], sampling_params=GREEDY | {"max_new_tokens": 1}, **asked)
    meta, expected = reply["meta_info"], scores(reference, [5, 6, 7, 8])

    def triple(position, token):
        return [pytest.approx(expected[position, token].item(), abs=1e-4), token, None]

    assert meta["input_token_logprobs"] == [[None, 7, None], triple(2, 8)]
    assert meta["input_token_ids_logprobs"] == [None, [triple(2, 9)]]
    assert meta["output_top_logprobs"] == [[triple(3, token) for token in expected[3].topk(2).indices.tolist()]]


def test_cache_salt_separates_tenants(tiny):
    replies = [tiny.post(COMPLETIONS, prompt=[9] * 40, max_tokens=1, cache_salt=salt) for salt in "aba"]
    assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies] == [0, 0, 32]
