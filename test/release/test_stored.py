"""A server opens the data folder and the draft head that each release wrote, with write_stored.py."""

import json
import shutil

import pytest

from serving import ROOT, Server, wait_until

RELEASES = ROOT / "test/data/releases"
STORED_OBJECTS = {
    "0.1.0": {"file", "batch", "response", "list"},
    "0.2.0": {"file", "batch", "response", "list", "conversation"},
}


@pytest.fixture(scope="module", params=STORED_OBJECTS)
def release(request):
    return RELEASES / request.param


@pytest.fixture(scope="module")
def record(release):
    return json.loads((release / "record.json").read_text())


@pytest.fixture(scope="module")
def server(release, tmp_path_factory):
    data = shutil.copytree(release / "data", tmp_path_factory.mktemp("home") / "data")
    flags = "--served-model-name", "tiny", "--device", "cpu", "--max-total-tokens", 4096, "--file-storage-path", data
    head = "--speculative-algorithm", "EAGLE3", "--speculative-draft-model-path", release / "head"
    with Server(release / "model", *flags, *head, "--disable-adaptive-speculation") as server:
        yield server


def within(now, then):
    """`now` without the keys that have been added since."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {key: within(value, then[key]) for key, value in now.items() if key in then}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return [within(*pair) for pair in zip(now, then)]
    return now


def test_what_was_stored_reads_as_it_did(release, server, record):
    assert {reply["object"] for reply in record["replies"].values()} == STORED_OBJECTS[release.name]
    for path, then in record["replies"].items():
        assert within(server.request(path)[1], then) == then, path
    contents = {path: server.open(path).read().decode() for path in record["contents"]}
    assert contents == record["contents"] and "høyvann\r\n" in contents.values()


def test_a_stored_conversation_goes_on(server, record):
    follows = record["follows"]
    reply = server.post(
        "/v1/responses", input="More.", max_output_tokens=1, previous_response_id=follows["previous_response_id"]
    )
    assert reply["usage"]["input_tokens"] == follows["input_tokens"]


def test_a_batch_that_was_cut_short_keeps_its_answer_and_gets_the_other(server, record):
    client = server.openai()
    batch = wait_until(lambda: (found := client.batches.retrieve(record["unfinished"])).completed_at and found, 120)
    old, new = (
        json.loads(line)["response"]["body"] for line in client.files.content(batch.output_file_id).iter_lines()
    )
    assert (old["usage"]["completion_tokens"], new["usage"]["completion_tokens"]) == (1, 300)
    assert old["created"] >= batch.created_at > new["created"]  # the release wrote under a clock far ahead


def test_the_head_drafts_what_the_model_says(server, record):
    greedy = {"temperature": 0, "max_new_tokens": 24, "ignore_eos": True}
    replies = server.post("/generate", input_ids=[one["prompt"] for one in record["answers"]], sampling_params=greedy)
    assert [reply["output_ids"] for reply in replies] == [one["output"] for one in record["answers"]]
    # A head that is misread still gives that output, at one token a step.
    assert sum(reply["meta_info"]["spec_accept_length"] for reply in replies) / len(replies) > 2
