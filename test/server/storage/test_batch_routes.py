"""/v1/files and /v1/batches on real servers, through the OpenAI SDK."""

import contextlib
import http.client
import json
import sqlite3
import urllib.parse

import openai
import psutil
import pytest
from openai.types import Batch, Completion, FileObject
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from checkpoints import write_checkpoint
from serving import Server, is_gone, wait_until

MAX_FILE_BYTES = 3_000_000
ENDED = ("completed", "failed", "expired", "cancelled")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"))


def replica(model, folder):
    flags = ["--batch-lease-seconds", 3, "--max-running-requests", 4, "--max-file-bytes", MAX_FILE_BYTES]
    return Server(
        model,
        "--file-storage-path",
        folder,
        "--max-body-bytes",
        1_000_000,
        "--max-total-tokens",
        8192,
        *flags,
        wait=False,
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("home") / "data"


@pytest.fixture(scope="module")
def server(model, folder):
    with replica(model, folder) as server:
        server.wait_ready()
        assert server.openai().files.list().data == [] and not folder.exists()
        yield server


@pytest.fixture
def client(server):
    return server.openai()


def jsonl(url, bodies):
    lines = ({"custom_id": f"c{i}", "method": "POST", "url": url, "body": body} for i, body in enumerate(bodies))
    return "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)


def completions(count, tokens):
    return [{"prompt": f"line {i}:", "max_tokens": tokens, "temperature": 0, "ignore_eos": True} for i in range(count)]


def submit(client, url, content, **settings):
    file = client.files.create(file=("in.jsonl", content), purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint=url, completion_window="24h", **settings)


def watch(client, batch, condition=lambda batch: batch.status in ENDED):
    def poll():
        current = Batch.model_validate(client.batches.retrieve(batch.id).to_dict(), strict=True)
        return condition(current) and current

    return wait_until(poll, 200)


def rows(client, file_id):
    return [json.loads(line) for line in client.files.content(file_id).content.splitlines()]


def test_file_comes_back_byte_for_byte_until_it_is_deleted(client, folder):
    content, name = bytes(range(256)) * 10_000, "../../雪 <b>.bin"
    file = FileObject.model_validate(client.files.create(file=(name, content), purpose="user_data").to_dict())
    assert (file.filename, file.bytes, file.expires_at) == (name, len(content), None)
    assert client.files.retrieve(file.id).to_dict() == file.to_dict()
    assert client.files.content(file.id).content == content
    assert client.files.delete(file.id).deleted
    assert not (folder / "files" / file.id).exists()
    for attempt in (client.files.retrieve, client.files.content, client.files.delete):
        with pytest.raises(openai.NotFoundError, match=file.id):
            attempt(file.id)


def test_files_are_listed_in_pages_even_while_they_are_being_deleted(client):
    ids = [client.files.create(file=("a", b""), purpose="vision").id for _ in range(5)]
    client.files.create(file=("b", b"x"), purpose="assistants")
    assert [file.id for file in client.files.list(purpose="vision", order="asc", limit=2)] == ids
    assert [client.files.delete(file.id).id for file in client.files.list(purpose="vision", limit=2)] == ids[::-1]
    assert client.files.list(purpose="vision").data == []


def test_files_expire_when_asked_and_batch_inputs_by_default(client):
    hour = client.files.create(
        file=("a", b"x"), purpose="user_data", expires_after={"anchor": "created_at", "seconds": 3600}
    )
    month = client.files.create(file=("a", b"x"), purpose="batch")
    assert (hour.expires_at - hour.created_at, month.expires_at - month.created_at) == (3600, 30 * 86400)


@pytest.mark.parametrize(
    ("settings", "status", "param"),
    [
        ({"purpose": "fun"}, 400, "purpose"),
        ({"expires_after": {"anchor": "created_at", "seconds": 5}}, 400, "expires_after.seconds"),
        ({"expires_after": {"anchor": "created_at", "seconds": "soon"}}, 400, "expires_after.seconds"),
        ({"file": ("a", bytes(MAX_FILE_BYTES + 1))}, 413, "file"),
        ({"file": ("a", bytes(2 * MAX_FILE_BYTES))}, 413, "file"),
    ],
)
def test_bad_upload_is_refused_and_leaves_nothing(client, folder, settings, status, param):
    before = set(folder.glob("files/*"))
    with pytest.raises(openai.APIStatusError) as refusal:
        client.files.create(**{"file": ("a", b"x"), "purpose": "batch"} | settings)
    assert (refusal.value.status_code, refusal.value.param) == (status, param)
    assert set(folder.glob("files/*")) == before


PURPOSE_PART = b'--b\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nbatch\r\n--b'


@pytest.mark.parametrize(
    ("kind", "body", "words"),
    [
        ("application/json", b"{}", "multipart/form-data"),
        ("multipart/form-data", b"", "boundary"),
        ("multipart/form-data; boundary=b", b"junk", "cannot be read"),
        ("multipart/form-data; boundary=b", PURPOSE_PART + b"--\r\n", "`file` is required"),
        (
            "multipart/form-data; boundary=b",
            PURPOSE_PART + b'\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\nhalf of a fi',
            "complete part",
        ),
    ],
)
def test_broken_form_is_refused(server, kind, body, words):
    with contextlib.closing(http.client.HTTPConnection(urllib.parse.urlsplit(server.url).netloc)) as connection:
        connection.request("POST", "/v1/files", body, {"Content-Type": kind})
        response = connection.getresponse()
        assert response.status == 400
        assert words in json.load(response)["error"]["message"]


def test_batch_saved_by_powershell_answers_as_live_requests_do(client):
    bodies = [
        {"model": "m", "messages": [{"role": "user", "content": text}], "max_tokens": 6, "temperature": 0}
        for text in ("Tromsø 雪", "two", "three", "four")
    ]
    bodies[1]["temperature"] = -1
    content = jsonl("/v1/chat/completions", [*bodies[:3], bodies[3] | {"stream": True}]).replace("\n", "\r\n\r\n")
    expiry = {"anchor": "created_at", "seconds": 7200}
    batch = submit(
        client, "/v1/chat/completions", content.encode("utf-16"), metadata={"a": "b"}, output_expires_after=expiry
    )
    batch = watch(client, batch)
    assert (batch.status, batch.metadata) == ("completed", {"a": "b"})
    assert batch.request_counts.to_dict() == {"total": 4, "completed": 3, "failed": 1}
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at

    answers = rows(client, batch.output_file_id)
    assert [row["custom_id"] for row in answers] == ["c0", "c2", "c3"]
    batched = [ChatCompletion.model_validate(row["response"]["body"]) for row in answers]
    live = [client.chat.completions.create(**bodies[i]) for i in (0, 2, 3)]
    assert [each.choices[0].message.content for each in batched] == [each.choices[0].message.content for each in live]
    assert batch.usage.input_tokens == sum(each.usage.prompt_tokens for each in live)
    assert batch.usage.output_tokens == sum(each.usage.completion_tokens for each in live)

    (failure,) = rows(client, batch.error_file_id)
    assert (failure["custom_id"], failure["response"]["status_code"]) == ("c1", 400)
    assert failure["response"]["body"]["error"]["param"] == "temperature"
    output = client.files.retrieve(batch.output_file_id)
    assert (output.purpose, output.expires_at - output.created_at) == ("batch_output", 7200)
    assert next(iter(client.batches.list(limit=1))).id == batch.id
    with pytest.raises(openai.BadRequestError, match="completed"):
        client.batches.cancel(batch.id)


def test_batch_of_responses(client):
    body = {"input": "hi", "max_output_tokens": 5, "ignore_eos": True}
    batch = watch(client, submit(client, "/v1/responses", jsonl("/v1/responses", [body, body]).encode()))
    assert (batch.error_file_id, batch.usage.output_tokens) == (None, 10)
    for row in rows(client, batch.output_file_id):
        response = Response.model_validate(row["response"]["body"])
        assert client.responses.retrieve(response.id).output_text == response.output_text != ""


def test_file_with_bad_lines_fails_before_any_runs(client):
    good = jsonl("/v1/completions", completions(2, 1))
    batch = watch(client, submit(client, "/v1/completions", f"{good}\n{{oops\n{good}".encode()))
    assert (batch.status, batch.output_file_id, batch.request_counts.completed) == ("failed", None, 0)
    assert [(error.line, error.code) for error in batch.errors.data] == [
        (4, "invalid_json_line"),
        (5, "duplicate_custom_id"),
        (6, "duplicate_custom_id"),
    ]


def test_bad_batch_request_names_its_field(server, client):
    good = {"input_file_id": client.files.create(file=("a", b""), purpose="batch").id, "endpoint": "/v1/completions"}
    for change, status, param in [
        ({"input_file_id": "../banyan.db"}, 404, "input_file_id"),
        ({"input_file_id": client.files.create(file=("a", b""), purpose="vision").id}, 400, "input_file_id"),
        ({"endpoint": "/v1/videos"}, 400, "endpoint"),
        ({"completion_window": "1h"}, 400, "completion_window"),
        ({"metadata": {"a": "b" * 513}}, 400, "metadata"),
    ]:
        got, reply = server.request("/v1/batches", good | change)
        assert (got, reply["error"]["param"]) == (status, param)
    assert server.request("/v1/batches/batch_1")[0] == server.request("/v1/batches/batch_1/cancel", {})[0] == 404
    assert server.request("/v1/batches?limit=0")[1]["error"]["param"] == "limit"


def test_batch_yields_to_a_live_request_and_cancelling_accounts_for_every_line(server, client):
    bodies = completions(1, 1) + [body | {"n": 16} for body in completions(59, 480)]
    batch = submit(client, "/v1/completions", jsonl("/v1/completions", bodies).encode())
    watch(client, batch, lambda batch: batch.request_counts.completed)
    # Every slot is taken and dozens of choices wait. In its turn, this request would come after whole lines.
    server.post("/v1/completions", prompt="now", max_tokens=1)
    cancelling = client.batches.cancel(batch.id)
    assert cancelling.status == "cancelling" and cancelling.request_counts.completed < 3

    batch = watch(client, batch)
    answers, rest = rows(client, batch.output_file_id), rows(client, batch.error_file_id)
    assert (batch.status, client.batches.cancel(batch.id).status) == ("cancelled", "cancelled")
    assert sorted(row["custom_id"] for row in answers + rest) == sorted(f"c{i}" for i in range(60))
    assert {row["error"]["code"] for row in rest} == {"batch_cancelled"}
    assert (batch.request_counts.completed, batch.request_counts.failed) == (len(answers), len(rest))


LONG = [body | {"echo": True} for body in completions(300, 24)]


def progress(server, batch, beyond):
    counts = watch(server.openai(), batch, lambda batch: batch.request_counts.completed > beyond).request_counts
    assert counts.completed < len(LONG)
    return counts.completed


def assert_each_line_answered_once(server, batch):
    batch = watch(server.openai(), batch)
    assert (batch.status, batch.error_file_id, batch.usage.output_tokens) == ("completed", None, 300 * 24)
    answers = rows(server.openai(), batch.output_file_id)
    assert [row["custom_id"] for row in answers] == [f"c{i}" for i in range(300)]
    for row, body in zip(answers, LONG):
        assert Completion.model_validate(row["response"]["body"]).choices[0].text.startswith(body["prompt"])


def test_batch_resumes_after_a_kill_and_after_the_schedulers_death(model, tmp_path):
    with replica(model, tmp_path) as first:
        first.wait_ready()
        batch = submit(first.openai(), "/v1/completions", jsonl("/v1/completions", LONG).encode())
        done, scheduler = progress(first, batch, 4), first.child("scheduler")
        first.process.kill()
        wait_until(lambda: is_gone(scheduler))
    with replica(model, tmp_path) as second:
        second.wait_ready()
        assert second.openai().batches.retrieve(batch.id).request_counts.completed >= done
        progress(second, batch, done + 12)
        second.child("scheduler").kill()
        assert second.popen.wait(60) == 1
    with replica(model, tmp_path) as third:
        third.wait_ready()
        assert_each_line_answered_once(third, batch)
    assert len(list(tmp_path.glob("files/*"))) == 2


def test_replicas_share_responses_and_files_and_one_takes_over_from_the_other(server, model, folder):
    with replica(model, folder) as peer:
        peer.wait_ready()
        first = server.openai().responses.create(input="hi", max_output_tokens=3)
        second = peer.openai().responses.create(input="more", max_output_tokens=3, previous_response_id=first.id)
        assert next(iter(server.openai().responses.input_items.list(second.id, order="asc"))).content[0].text == "hi"

        file = server.openai().files.create(file=("in", jsonl("/v1/completions", LONG).encode()), purpose="batch")
        batch = peer.openai().batches.create(input_file_id=file.id, endpoint="/v1/completions", completion_window="24h")
        progress(server, batch, 4)
        holder, other = (peer, server) if batch.id in peer.log() else (server, peer)
        assert batch.id not in other.log()
        with stalled(holder, folder):
            wait_until(lambda: batch.id in other.log())
        wait_until(lambda: "taken over" in holder.log())
        assert_each_line_answered_once(holder, batch)


@contextlib.contextmanager
def stalled(server, folder):
    """Suspends the server between two of its transactions, as a stall inside one holds up every writer."""
    with contextlib.closing(sqlite3.connect(folder / "banyan.db", 30)) as database, database:
        database.execute("BEGIN IMMEDIATE")
        server.process.suspend()
        wait_until(
            lambda: all(psutil.Process(t.id).status() == psutil.STATUS_STOPPED for t in server.process.threads())
        )
    try:
        yield
    finally:
        server.process.resume()
