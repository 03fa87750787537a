"""The fields that trainers and evaluators send, on a server that drafts, against transformers."""

import re

import pytest
import torch

from checkpoints import BOS_ID, VOCAB_SIZE
from native_support import GREEDY, continuation

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
PROMPT = [(7 * position) % 300 for position in range(50)]  # longer than a step
HELLO = [{"role": "user", "content": "Hello"}]
EXACT = {"temperature": 0, "max_tokens": 6, "ignore_eos": True, "return_token_ids": True}


def complete(server, prompt=PROMPT, **fields):
    return server.post(COMPLETIONS, prompt=prompt, **EXACT | fields)["choices"][0]


def logprobs_of(reference, token_ids):
    return reference(torch.tensor([token_ids])).logits[0].log_softmax(-1)


def tokenize(server, text):
    return server.post("/tokenize", prompt=text)["tokens"]


def filtered_continuation(reference, count, allowed=range(VOCAB_SIZE), words=()):
    output = []
    for _ in range(count):
        barred = {word[-1] for word in words if output[len(output) - len(word) + 1 :] == word[:-1]}
        scores = logprobs_of(reference, PROMPT + output)[-1]
        output.append(max(set(allowed) - barred, key=scores.__getitem__))
    return output


def test_chat_takes_token_ids_and_gives_them_back(server, reference):
    reply = server.post(CHAT, messages=HELLO, input_ids=PROMPT, **EXACT)
    [choice] = reply["choices"]
    assert reply["prompt_token_ids"] == choice["prompt_token_ids"] == PROMPT
    assert choice["token_ids"] == continuation(reference, PROMPT)
    chunks = server.stream(CHAT, messages=[], input_ids=PROMPT, **EXACT)
    assert chunks[0]["prompt_token_ids"] == PROMPT
    assert [i for chunk in chunks for i in chunk["choices"][0].get("token_ids", [])] == choice["token_ids"]
    assert server.generate(PROMPT, return_prompt_token_ids=True)["prompt_token_ids"] == PROMPT


def test_named_tokens_have_their_logprobs_under_their_ids(server, reference):
    output = continuation(reference, PROMPT)
    rows = logprobs_of(reference, PROMPT + output)[len(PROMPT) - 1 :]
    expected = [{f"token_id:{i}": row[i].item() for i in (token, 5, 17)} for token, row in zip(output, rows)]
    fields = {"logprob_token_ids": [5, 17], "return_tokens_as_token_ids": True}
    columns = complete(server, logprobs=3, **fields)["logprobs"]
    entries = server.post(CHAT, messages=[], input_ids=PROMPT, logprobs=True, **EXACT, **fields)["choices"][0][
        "logprobs"
    ]["content"]
    assert columns["tokens"] == [entry["token"] for entry in entries] == [f"token_id:{token}" for token in output]
    for wanted, by_name, entry in zip(expected, columns["top_logprobs"], entries, strict=True):
        assert by_name == pytest.approx(wanted, abs=1e-4)
        assert {top["token"]: top["logprob"] for top in entry["top_logprobs"]} == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize("top", [0, 3, 100])
def test_prompt_logprobs_have_the_values_and_ranks_of_transformers(server, reference, top):
    choice = complete(server, prompt_logprobs=top, logprobs=1)
    chat = server.post(CHAT, messages=[], input_ids=PROMPT, prompt_logprobs=top, **EXACT)
    assert chat["choices"][0]["logprobs"] is None
    assert [len(alternatives) for alternatives in choice["logprobs"]["top_logprobs"]] == [1] * 6
    for first, *entries in choice["prompt_logprobs"], chat["prompt_logprobs"]:
        assert first is None
        for token, row, entry in zip(PROMPT[1:], logprobs_of(reference, PROMPT[:-1]), entries, strict=True):
            assert set(map(int, entry)) == {token, *row.topk(top).indices.tolist()}
            for name, scored in entry.items():
                assert scored["logprob"] == pytest.approx(row[int(name)].item(), abs=1e-4)
                assert (row > row[int(name)] + 1e-4).sum() < scored["rank"] <= (row >= row[int(name)] - 1e-4).sum()


def test_prompt_is_cut_at_the_side_that_is_asked_for(server, reference):
    choice = complete(server, truncate_prompt_tokens=10)
    assert (choice["prompt_token_ids"], choice["token_ids"]) == (PROMPT[-10:], continuation(reference, PROMPT[-10:]))
    assert complete(server, truncate_prompt_tokens=10, truncation_side="right")["prompt_token_ids"] == PROMPT[:10]
    assert complete(server, truncate_prompt_tokens=-1)["prompt_token_ids"] == PROMPT
    fitted = complete(server, truncate_prompt_tokens=-1, max_tokens=32768 - 20, stop_regex="(?s).")
    assert fitted["prompt_token_ids"] == PROMPT[-20:]
    overlong = "x" * 200_000 + "123"
    assert complete(server, overlong, truncate_prompt_tokens=4, echo=True, max_tokens=0)["text"] == "x123"
    whole = server.post("/tokenize", messages=HELLO)["tokens"]
    assert server.post(CHAT, messages=HELLO, truncate_prompt_tokens=5, **EXACT)["prompt_token_ids"] == whole[-5:]


def test_only_allowed_tokens_are_drawn(server, reference):
    allowed = [3, 64, 65, 200, BOS_ID]
    expected = filtered_continuation(reference, 24, allowed)
    assert complete(server, allowed_token_ids=allowed, max_tokens=24)["token_ids"] == expected
    assert server.generate(PROMPT, GREEDY | {"allowed_token_ids": allowed})["output_ids"] == expected[:6]
    assert set(complete(server, allowed_token_ids=allowed, temperature=5, max_tokens=60)["token_ids"]) == set(allowed)


def test_bad_words_never_appear_though_drafts_offer_them(server, reference):
    digits = tokenize(server, "123")
    free = complete(server, allowed_token_ids=digits, max_tokens=30)["text"]
    bad_words = [free[:3], free[-2:]]
    expected = filtered_continuation(reference, 30, digits, [tokenize(server, word) for word in bad_words])
    choice = complete(server, allowed_token_ids=digits, bad_words=bad_words, max_tokens=30)
    assert choice["token_ids"] == expected
    assert not any(word in choice["text"] for word in bad_words)
    assert free[0] not in complete(server, allowed_token_ids=digits, bad_words=[free[0]], max_tokens=30)["text"]


def test_filter_holds_beside_a_grammar_or_the_request_fails(server):
    text = complete(server, regex="[0-9]{20}", bad_words=list("01234567"), temperature=2, max_tokens=30)["text"]
    assert re.fullmatch("[89]{20}", text)
    status, error = server.request(COMPLETIONS, {"prompt": PROMPT, "regex": "123", "bad_words": ["23"]})
    assert status == 400 and "bars all" in error["message"]


def test_stop_regex_ends_the_text_after_its_first_match(server):
    digits = {"allowed_token_ids": tokenize(server, "123"), "temperature": 3, "seed": 1, "max_tokens": 80}
    free = complete(server, **digits)["text"]
    patterns = ["x", "1[23]{2}1"]
    expected = free[: re.search(patterns[1], free).end()]
    choice = complete(server, stop_regex=patterns, **digits)
    assert (choice["text"], choice["finish_reason"], choice["matched_stop"]) == (expected, "stop", patterns[1])
    assert len(choice["token_ids"]) == len(expected)
    chunks = server.stream(COMPLETIONS, prompt=PROMPT, stop_regex=patterns, **EXACT | digits)
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == expected


def test_text_routes_answer_in_the_words_of_vllm_too(server):
    reply = server.post("/tokenize", prompt="a t!", return_token_strs=True)
    assert reply["token_strs"] == ["a", "Ġt", "!"]
    assert server.post("/detokenize", tokens=reply["tokens"]) == {"text": "a t!", "prompt": "a t!"}


def test_extra_key_is_a_salt_on_openai_routes(server):
    def cached(extra_key):
        usage = server.post(COMPLETIONS, prompt=PROMPT, extra_key=extra_key, **EXACT)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached("one"), cached("other"), cached("one")] == [0, 0, 48]


def test_scores_take_a_temperature(server, reference):
    body = {"query": PROMPT, "items": [[1]], "label_token_ids": [4, 5, 6], "apply_softmax": True, "temperature": 0.5}
    expected = (logprobs_of(reference, [*PROMPT, 1])[-1, 4:7] / 0.5).softmax(0)
    assert server.post("/v1/score", **body)["scores"][0] == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        *((path, {"return_routed_experts": True}) for path in (CHAT, COMPLETIONS, "/generate")),
        *((path, {"return_sampling_mask": True}) for path in (CHAT, "/generate")),
        *((path, {"mm_processor_kwargs": {"max_pixels": 9}}) for path in (CHAT, "/generate", "/tokenize")),
        (CHAT, {"modalities": ["text", "audio"]}),
        (CHAT, {"add_special_tokens": True}),
        (CHAT, {"return_meta_info": True}),
        (CHAT, {"session_params": {"id": "s"}}),
        (CHAT, {"kv_transfer_params": {"do_remote_decode": True}}),
        (CHAT, {"logprob_token_ids": [1]}),
        (CHAT, {"input_ids": [VOCAB_SIZE]}),
        (CHAT, {"truncate_prompt_tokens": 0}),
        (CHAT, {"prompt_logprobs": 1, "stream": True}),
        (COMPLETIONS, {"prompt_logprobs": -1}),
        (COMPLETIONS, {"prompt_embeds": "AAAA"}),
        (COMPLETIONS, {"thinking_token_budget": 5}),
        (COMPLETIONS, {"repetition_detection": {"max_pattern_size": 4}}),
        (COMPLETIONS, {"custom_params": {"return_top_p_token_ids": True}}),
        ("/generate", {"return_entropy": True}),
        ("/v1/messages", {"prompt_logprobs": 1}),
        ("/v1/score", {"return_token_logprobs": True}),
        ("/v1/score", {"temperature": 2}),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_peers_field_that_cannot_be_honoured_is_refused_by_name(server, path, fields):
    sound = {
        COMPLETIONS: {"prompt": "Hi", "max_tokens": 1},
        "/generate": {"text": "Hi", "sampling_params": {"max_new_tokens": 1}},
        "/v1/score": {"query": "Hi", "items": ["!"], "label_token_ids": [1]},
    }.get(path, {"messages": HELLO, "max_tokens": 1})
    status, reply = server.request(path, sound | fields)
    assert status == 400 and next(iter(fields)) in reply["error"]["message"]
