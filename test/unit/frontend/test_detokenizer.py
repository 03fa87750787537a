import random

import pytest

from banyan.protocol.messages import DetokenizerSettings, Finish, Load, Opening, TokenBatch, TokenLogprob, Tokens
from banyan.text.vocabulary import Vocabulary
from banyan.workers.detokenizer import Detokenizer
from tokenizer_kinds import KINDS, awkward_text, train

LENGTH = Finish("length")


def run(backend, steps, finish=LENGTH, prompt=(), **decoding):
    """The outputs for one request's steps, and whether the scheduler was told to stop."""
    detokenizer, outputs, stopped = Detokenizer(Vocabulary(backend)), [], []
    rows = [Tokens(1, step, [TokenLogprob(i, -1.0) for i in step]) for step in steps]
    rows[0].opening, rows[-1].finish = Opening(DetokenizerSettings(**decoding), list(prompt), 0, None), finish
    for row in rows:
        new, ids = detokenizer.process([TokenBatch([row], Load())])
        outputs += new
        stopped += ids
    assert [output.finish is not None for output in outputs] == [False] * (len(outputs) - 1) + [True]
    assert all([record.token_id for record in output.logprobs or ()] == output.token_ids for output in outputs)
    return outputs, bool(stopped)


def spell(*steps):
    """A token for each character."""
    backend = train("gpt2")
    return [
        [i for character in step for i in backend.encode(character, add_special_tokens=False).ids] for step in steps
    ]


def split(rng, ids):
    cuts = sorted(rng.sample(range(1, len(ids)), rng.randrange(len(ids))))
    return [ids[start:end] for start, end in zip([0, *cuts], [*cuts, len(ids)])]


def text_of(outputs):
    return "".join(output.text for output in outputs)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("skip", [True, False])
def test_any_split_joins_to_the_one_shot_decoding(kind, skip):
    backend, rng = train(kind), random.Random(0)
    for _ in range(100):
        ids = backend.encode(awkward_text(rng, 20), add_special_tokens=False).ids
        outputs, _ = run(backend, split(rng, ids), skip_special_tokens=skip, interval=rng.randint(1, 4))
        assert text_of(outputs) == backend.decode(ids, skip_special_tokens=skip)


def test_bytes_that_are_no_characters_decode_as_they_do_in_one_shot():
    backend, rng = train("gpt2"), random.Random(0)
    for _ in range(200):
        ids = rng.choices(range(256), k=12)
        assert text_of(run(backend, split(rng, ids))[0]) == backend.decode(ids)


@pytest.mark.parametrize("kind", ["gpt2", "sentencepiece"])
def test_character_is_sent_with_its_last_byte(kind):
    ids = train(kind).encode("🧭雪", add_special_tokens=False).ids[-7:]
    assert [output.text for output in run(train(kind), [[i] for i in ids])[0]] == ["", "", "", "🧭", "", "", "雪"]


def test_first_token_keeps_its_space_after_a_prompt():
    backend = train("sentencepiece")
    first, second = backend.encode("the tide", add_special_tokens=False).ids
    assert text_of(run(backend, [[second]], prompt=[first])[0]) == " tide"


def test_stop_split_across_steps_never_leaks():
    outputs, stopped = run(train("gpt2"), spell("go E", "ND", "!x", "more"), stop=("END!",))
    assert [output.text for output in outputs] == ["go ", "", ""]
    assert outputs[-1].finish == Finish("stop", "END!") and stopped
    assert sum(len(output.token_ids) for output in outputs) == 7


def test_stop_inside_the_last_step_beats_the_length_limit():
    [output], stopped = run(train("gpt2"), spell("a;b"), stop=(";",))
    assert (output.text, len(output.token_ids), output.finish, stopped) == ("a", 2, Finish("stop", ";"), False)


def test_only_what_could_become_a_stop_is_held_and_the_end_releases_it():
    outputs, _ = run(train("gpt2"), spell("EN", "Tx", "so EN"), stop=("END!",))
    assert [output.text for output in outputs] == ["", "ENTx", "so EN"]


def test_stop_within_the_minimum_tokens_does_not_count():
    assert text_of(run(train("gpt2"), spell("a;b;c"), stop=(";",), stop_after=2)[0]) == "a;b"


@pytest.mark.parametrize(("keep", "text"), [(False, "a"), (True, "a;")])
def test_stop_token_is_counted_and_shown_only_on_request(keep, text):
    [step] = spell("a;")
    [output], _ = run(train("gpt2"), [step], Finish("stop", step[-1]), keep_stop=keep)
    assert (output.text, output.token_ids) == (text, step)


@pytest.mark.parametrize("keep", [False, True])
def test_earliest_ending_stop_wins_under_any_split(keep):
    backend, rng = train("gpt2"), random.Random(0)
    for _ in range(500):
        text = "".join(rng.choices("et a", k=20))
        stops = tuple("".join(rng.choices("et a", k=rng.randint(2, 4))) for _ in range(2))
        ids = backend.encode(text, add_special_tokens=False).ids
        end = next((end for end in range(len(text) + 1) if text[:end].endswith(stops)), None)
        longest = max((len(stop) for stop in stops if text[:end].endswith(stop)), default=0)
        expected = text if end is None else text[: end if keep else end - longest]
        assert text_of(run(backend, split(rng, ids), stop=stops, keep_stop=keep)[0]) == expected


def test_marker_tokens_are_placed_and_lookalike_text_is_not():
    backend = train("gpt2")
    marker = backend.token_to_id("<s>")
    [before, after] = spell("<s>雪", "x")
    [output], _ = run(backend, [[*before, marker, *after]], marker_ids=(marker,))
    assert (output.text, output.markers, output.ends) == ("<s>雪<s>x", [4], [1, 2, 3, 3, 3, 4, 7, 8])


@pytest.mark.parametrize(
    ("steps", "decoding", "text", "matched"),
    [
        (["so 1", "2.", "5 and"], {"stop_regex": (r"\d+\.\d",)}, "so 12.5", r"\d+\.\d"),
        (["a雪", "b雪c"], {"stop_regex": ("x", "雪.雪")}, "a雪b雪", "雪.雪"),
        (["axb a.b c"], {"stop_regex": (r"\Qa.b", r"\Qc\E")}, "axb a.b", r"\Qa.b"),
        (["a1b2c3"], {"stop_regex": (r"\d",), "stop_after": 3}, "a1b2", r"\d"),
        (["ab1c"], {"stop_regex": (r"\d",), "stop": ("b1c",)}, "ab1", r"\d"),
        (["ab1c"], {"stop_regex": (r"\dc",), "stop": ("b1",)}, "a", "b1"),
        (["b" + "a" * 2000], {"stop_regex": ("^a",)}, "b" + "a" * 2000, None),
        (["<" + "a" * 1000 + ">!"], {"stop_regex": ("<a*>",)}, "<" + "a" * 1000 + ">", "<a*>"),
        (["a" * 60 + "!"], {"stop_regex": ("(a+)+b",)}, "a" * 60 + "!", None),
    ],
)
def test_stop_regex_keeps_its_match_and_drops_the_rest(steps, decoding, text, matched):
    outputs, _ = run(train("gpt2"), spell(*steps), **decoding)
    assert (text_of(outputs), outputs[-1].finish.matched) == (text, matched)
    assert outputs[-1].finish.reason == ("stop" if matched else "length")


def test_stop_regex_that_is_slow_to_search_fails_only_its_request():
    text = "".join(random.Random(0).choices("ab", k=3000))
    outputs, stopped = run(train("gpt2"), spell(text, "!"), stop_regex=("a[ab]{900}c",))
    assert stopped and (outputs[-1].finish.reason, outputs[-1].finish.status) == ("error", 400)


def test_versions_part_the_tokens_where_the_weights_changed_though_they_wait_for_their_interval():
    detokenizer = Detokenizer(Vocabulary(train("gpt2")), "a")
    opening = Opening(DetokenizerSettings(interval=64), [], 0, None)
    batches = [
        TokenBatch([Tokens(1, [5, 6], opening=opening), Tokens(2, [5], opening=opening, finish=LENGTH)], Load(), "b"),
        TokenBatch([], Load(), "a"),
        TokenBatch([Tokens(1, [7])], Load(), "c"),
        TokenBatch(
            [Tokens(1, [8, 9], finish=Finish("stop", 9)), Tokens(3, [], opening=opening, finish=LENGTH)], Load()
        ),
    ]
    outputs, _ = detokenizer.process(batches)
    assert {output.id: [(span.version, span.start, span.end) for span in output.versions] for output in outputs} == {
        1: [("a", 0, 3), ("c", 3, 5)],
        2: [("a", 0, 1)],
        3: [("c", 0, 0)],
    }
