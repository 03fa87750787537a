"""The tokens by which the scheduler knows that a reply has called a tool."""

import pytest

from chat.support import TWO_CALLS, encode, prepare

HARMONY_CALL = "<|channel|>commentary to=functions.add<|message|>{}<|call|>"
CALLS = TWO_CALLS | {"gpt-oss": HARMONY_CALL}
ANSWERS = (
    "<think>[THINK]<|channel>Hm.<channel|>[/THINK]</think>Yes.</s>"
    "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.<|return|>"
)


@pytest.mark.parametrize("name", ["qwen25", "qwen3_coder", "mistral", "glm47", "gemma4", "deepseekv31", "gpt-oss"])
def test_a_call_has_one_of_them_and_an_answer_has_none(name):
    call_token_ids = set(prepare(name).call_token_ids)
    assert call_token_ids & set(encode(CALLS[name]))
    assert not call_token_ids & set(encode(ANSWERS))
    assert prepare(name, tools=[]).call_token_ids == ()
