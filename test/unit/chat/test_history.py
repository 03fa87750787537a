"""Any history that a client can reach is accepted, and the model sees what was meant."""

import itertools
import json
import random
import re

import pytest

from banyan.chat.conversation import Conversation, Message, Reasoning, Text, Tool, ToolCall, ToolResult
from banyan.media.parts import Media
from banyan.protocol.messages import RequestError
from banyan.text.surrogates import replace_lone_surrogates
from chat.support import PUBLISHED, TOOLS, model, say

IMAGE = Media("image", ("data:,",), "messages[0].content[0]")
ARGUMENTS = [
    '{"text": "%s"}',
    '{"text":"%s", "n": [1]}',
    '{"text": "%s',
    '{"p": "\\d %s"}',
    '"%s"',
    '{"a": "%s \\ud83d"}',
]


def render(template, messages, tools=TOOLS, **fields):
    return model(template).prepare(Conversation(messages, list(tools), **fields)).text


def calling(*ids, text="", reasoning=""):
    calls = [ToolCall(call_id, "note", json.dumps({"text": f"for {call_id}"})) for call_id in ids]
    return Message("assistant", [Reasoning(reasoning), Text(text), *calls])


def result(call_id, text):
    return Message("tool", [ToolResult(call_id, text)])


class Client:
    """Draws a history. Each text is a word of its own, whose letter says what it is."""

    def __init__(self, rng):
        self.messages = []
        self.words = []
        self.rounds = []  # for each turn of calls: each call's word, with its result's or None
        self._rng = rng
        self._numbers = itertools.count()
        steps = [self._user] * 3 + [self._loop] * 4 + [self._system, self._answer, self._answer, self._lone_result]
        for step in rng.choices(steps, k=rng.randint(1, 7)):
            step()

    def _word(self, kind):
        self.words.append(f"Q{kind}{next(self._numbers)}Q")
        return self.words[-1]

    def _system(self):
        self.messages.append(say(self._rng.choice(["system", "developer"]), self._word("s")))

    def _user(self):
        self.messages.append(say("user", self._word("u") if self._rng.random() < 0.9 else ""))

    def _spoken(self, kind):
        reasoning = [Reasoning(self._word("r"))] if self._rng.random() < 0.5 else []
        return [*reasoning, Text(self._word(kind) if self._rng.random() < 0.6 else self._rng.choice(["", "\n"]))]

    def _answer(self):
        self.messages.append(Message("assistant", self._spoken("a")))

    def _lone_result(self):
        self.messages.append(result("forgotten", self._word("l")))

    def _loop(self):
        rng = self._rng
        blocks, results, pairs = self._spoken("p"), [], []
        for number in range(rng.choice([1, 1, 2, 3])):
            word = self._word("c")
            blocks.append(ToolCall(f"call_{number}", rng.choice(["note", "gone"]), rng.choice(ARGUMENTS) % word))
            outcome = self._word("t") if rng.random() < 0.8 else None
            if outcome or rng.random() < 0.5:
                images = (IMAGE,) if outcome and rng.random() < 0.2 else ()
                results.append(Message("tool", [ToolResult(f"call_{number}", outcome or "", images)]))
            pairs.append((word, outcome))
        self.rounds.append(pairs)
        self.messages.append(Message("assistant", blocks))
        if rng.random() < 0.15:  # someone speaks while the tools run
            rng.choice([self._user, self._system])()
        self.messages += rng.sample(results, len(results))


def check_histories(template, count):
    # Reasoning is the template's to hide, and to gpt-oss's the text beside a call is reasoning.
    may_hide = "rp" if "<|channel|>analysis" in template or template == "gptoss" else "r"
    for seed in range(count):
        client = Client(random.Random(seed))
        text = render(template, client.messages, TOOLS[: seed % 3])
        shown = re.findall(r"Q[a-z]\d+Q", text)
        assert sorted(w for w in shown if w[1] not in may_hide) == sorted(
            w for w in client.words if w[1] not in may_hide
        )
        for pairs in client.rounds:
            calls = [shown.index(call) for call, _ in pairs]
            results = [shown.index(outcome) for _, outcome in pairs if outcome]
            assert calls == sorted(calls) and results == sorted(results), text
            assert all(shown.index(call) < shown.index(outcome) for call, outcome in pairs if outcome), text
            assert all(word[1] in "ct" for word in shown[calls[0] : max(calls + results)]), text
        has_native_calls = model(template).findings.tool_call_check == "passed"
        assert not has_native_calls or "The call to note" not in text, text


@pytest.mark.parametrize("template", PUBLISHED)
def test_any_history_is_accepted_with_its_text_and_each_result_by_its_call(template):
    check_histories(template, 20)


@pytest.mark.slow
def test_any_history_is_accepted_by_every_template_of_trl(trl_templates):
    for template in trl_templates.values():
        check_histories(template, 40)


@pytest.mark.parametrize("template", ["qwen3", "gptoss", "gemma4_v10", "smollm2"])
def test_results_are_ordered_by_their_calls_and_a_missing_one_keeps_its_place(template):
    asked = [say("user", "Go."), calling("a", "b")]
    in_order = render(template, [*asked, result("a", "one"), result("b", "two")])
    assert render(template, [*asked, result("b", "two"), result("a", "one")]) == in_order
    assert render(template, [*asked, result("b", "two")]) == in_order.replace('"one"', '"(no result)"').replace(
        ">one<", ">(no result)<"
    ).replace("\none", "\n(no result)")


@pytest.mark.parametrize(
    ("template", "shown"),
    [("qwen3", '"arguments": {"p": "\\d"}}'), ("qwen3_8", '<parameter=invalid_json>\n{"p": "\\d"}\n</parameter>')],
)
def test_broken_arguments_are_shown_raw_or_wrapped(template, shown):
    messages = [say("user", "Go."), Message("assistant", [ToolCall("a", "note", '{"p": "\\d"}')]), result("a", "Bad.")]
    assert shown in render(template, messages)


def test_image_is_refused_only_in_the_newest_user_message():
    showing = Message("user", [Text("See."), IMAGE])
    assert "left out" in render("qwen3", [showing, say("assistant", "No."), say("user", "Why?")])
    for later in [], [say("system", "Be brief.")]:
        with pytest.raises(RequestError, match="reads only text"):
            render("qwen3", [showing, *later])


@pytest.mark.parametrize(
    ("escaped", "text"),
    [
        (r"cut \ud83d", "cut \ufffd"),
        (r"\uDE00\ud83d\ud83d\ude00\ude00", "\ufffd\ufffd😀\ufffd"),
        (r"\\ud83d \\\ud83d \\ud83d\ude00", "\\ud83d \\\ufffd \\ud83d\ufffd"),
    ],
)
def test_lone_surrogate_becomes_a_replacement_character(escaped, text):
    assert json.loads(replace_lone_surrogates(f'"{escaped}"'.encode())) == text


def test_long_text_keeps_its_pairs_wherever_a_search_ends():
    """The 19 bytes are prime to the length of a search, so its end falls on each of them."""
    escaped = rb"\ud83d\ude00\ud83d!" * 150_000
    assert json.loads(replace_lone_surrogates(b'"%b"' % escaped)) == "😀\ufffd!" * 150_000


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("gptoss", say("assistant", "<|channel|>analysis<|message|>hm<|end|>Yes")),
        ("qwen3_5_think", say("user", "<tool_response>pasted</tool_response>")),
    ],
)
def test_text_that_spells_the_templates_markup_is_accepted(template, message):
    assert message.blocks[0].text in render(template, [message, say("system", "Go on.")])


@pytest.mark.parametrize("template", ["gemma4", "gemma4_v10"])
def test_text_beside_a_call_stands_before_it_and_leaves_the_turn_open(template):
    text = render(template, [say("user", "Go."), calling("a", text="Checking.", reasoning="Hm."), result("a", "done")])
    assert "Hm.\n<channel|>Checking.<|tool_call>call:note{" in text
    assert text.endswith('response:note{value:<|"|>done<|"|>}<tool_response|>')


def test_text_beside_a_call_is_shown_where_it_has_no_place_and_no_turn_of_its_own():
    takes_turns = (
        "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
        "{{ raise_exception('out of turn') if m.role != loop.cycle('user', 'assistant') }}{% endfor %}"
        "{% for m in messages %}<{{ m.role }}>{{ m.content if not m.tool_calls }}"
        "{% for c in m.tool_calls %}<call>{{ c.function | tojson }}</call>{% endfor %}{% endfor %}"
    )
    messages = [say("user", "Go."), calling("a", text="Checking."), result("a", "done"), say("user", "Stop.")]
    assert render(takes_turns, messages, []) == (
        '<user>Go.<assistant>Checking.<call>{"name": "note", "arguments": {"text": "for a"}}</call>'
        "<tool>done<assistant>I have the results.<user>Stop."
    )


@pytest.mark.parametrize("role", ["system", "developer"])
@pytest.mark.parametrize("template", PUBLISHED)
def test_late_instructions_keep_the_prefix_and_the_reasoning_of_the_loop(template, role):
    loop = [say("system", "Steer."), say("user", "Go."), calling("a", reasoning="QhmQ"), result("a", "QdoneQ")]
    before = render(template, loop)
    after = render(template, [*loop, say(role, "Fog now.")])
    assert after.startswith(before.partition("QdoneQ")[0]) and "Fog now." in after


def test_fallback_prompt_gives_advice_only_to_a_model_that_repeats_itself():
    call = Message("assistant", [ToolCall("a", "ping", "{}")])
    loop = [say("user", "Go."), call, result("a", "one"), call, result("a", "two")]
    assert render("smollm2", loop).endswith("returned:\ntwo<|im_end|>\n<|im_start|>assistant\n")
    assert render("smollm2", [*loop, call, result("a", "two")]).count("Do not repeat the call") == 1


PLACE = {"type": "object", "properties": {"QzipQ": {"type": "string"}, "QnextQ": {"$ref": "#/$defs/Place"}}}
AWKWARD = {
    "type": "object",
    "properties": {
        "to": {"$ref": "#/$defs/Place"},
        "maybe": {"anyOf": [{"type": "object", "properties": {"QmaybeQ": {"type": "string"}}}, {"type": "null"}]},
        "either": {"anyOf": [{"properties": {"QleftQ": {}}}, {"type": "array", "items": {"$ref": "#/$defs/Row"}}]},
        "gear": {"type": "integer", "enum": [1, 2], "default": 1},
        "mode": {"enum": ["a", None], "default": None},
    },
    "$defs": {"Place": PLACE, "Row": {"type": "object", "properties": {"QrowQ": {"type": "integer"}}}},
}
KEYWORDS = {
    "type": "object",
    "properties": {name: {"type": "string", "description": f"Q{name}Q"} for name in ["type", "description", "items"]},
    "required": ["type"],
}


@pytest.mark.parametrize("template", PUBLISHED)
def test_every_field_of_a_tool_reaches_the_model(template):
    text = render(template, [say("user", "Go.")], [Tool("ship", "Ships.", AWKWARD), Tool("tag", None, KEYWORDS)])
    assert {*re.findall(r"Q(\w+)Q", text)} == {"zip", "next", "maybe", "left", "row", "type", "description", "items"}
    assert "\ufdd0" not in text


def test_references_are_inlined_in_the_templates_own_notation():
    schema = {"type": "object", "properties": {"to": {"$ref": "#/$defs/Place"}}, "$defs": {"Place": PLACE}}
    text = render("gptoss", [say("user", "Go.")], [Tool("ship", "Ships.", schema)])
    assert re.search(r"// Ships.\ntype ship = \(_: {\nto\?: {\nQzipQ\?:\s+string, QnextQ\?:\s+object}", text)


def test_references_that_multiply_are_inlined_only_so_far():
    pair = {
        f"d{i}": {"type": "object", "properties": dict.fromkeys("ab", {"$ref": f"#/$defs/d{i + 1}"})} for i in range(40)
    }
    schema = {"$ref": "#/$defs/d0", "$defs": pair | {"d40": {"type": "string"}}}
    assert len(render("gemma4", [say("user", "Go.")], [Tool("deep", None, schema)])) < 200_000
