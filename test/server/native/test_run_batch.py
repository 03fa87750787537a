"""The real command, over the scheduler that says what each prompt tells it to."""

import asyncio
import json
import os
import subprocess
import sys

import psutil
import pytest

from banyan.batches.output_file import OutputFile
from banyan.cli import main
from banyan.settings.config import StartupError
from banyan.storage.batch_record import LineResult
from scripted import WAIT
from serving import ENVIRONMENT, wait_until
from tokenizer_kinds import train, write_model

PROGRAM = (
    "from banyan import cli; from banyan.process import launch; launch.CHILDREN['scheduler'] = 'scripted'; cli.main()"
)
ANSWER = b'{"id":"batch_req_1","custom_id":"a","response":{"status_code":200}}'


def request(custom_id, **body):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": "/v1/completions", "body": body}) + "\n"


class Job:
    def __init__(self, folder):
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self.words = ["run-batch", str(write_model(folder, train("gpt2"))), f"-i={self.input}", f"-o={self.output}"]

    def write(self, last):
        lines = [request(f"line-{n}", prompt=f"«the {n}»") for n in range(100)]
        self.input.write_text("".join([*lines, request("bad", prompt="a", top_p=7), request(0, prompt=f"«{last}»")]))

    def start(self):
        command = [sys.executable, "-c", PROGRAM, *self.words]
        return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=ENVIRONMENT)

    def wait_for_all_but_the_last(self):
        wait_until(lambda: self.output.exists() and self.output.read_bytes().count(b"\n") == 101)


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


def test_killed_run_resumes_and_answers_each_line_once(job):
    job.write(last=WAIT)
    with job.start() as run:
        try:
            job.wait_for_all_but_the_last()
            with pytest.raises(SystemExit, match="Another run is writing"):
                main(job.words)
        finally:
            run.kill()
    kept = b"".join(job.output.read_bytes().splitlines(True)[:-1])
    os.truncate(job.output, len(kept) + 30)

    job.write(last="the end")
    log = job.start().communicate(timeout=60)[1]
    assert "100 of 102" in log and "101 succeeded and 1 failed" in log
    assert job.output.read_bytes().startswith(kept)
    lines = [json.loads(line) for line in job.output.read_text().splitlines()]
    bodies = {line["custom_id"]: line["response"]["body"] for line in lines}
    assert len(lines) == 102 and bodies.pop("bad")["error"]["param"] == "top_p"
    texts = {custom_id: body["choices"][0]["text"] for custom_id, body in bodies.items()}
    assert texts == {f"line-{n}": f"the {n}" for n in range(100)} | {0: "the end"}

    (job.input.parent / "config.json").unlink()  # with nothing left, no model is loaded
    with pytest.raises(SystemExit, match="^0$"):
        main(job.words)


def test_run_whose_engine_dies_says_so_and_keeps_its_answers(job):
    job.write(last=WAIT)
    with job.start() as run:
        try:
            job.wait_for_all_but_the_last()
            psutil.Process(run.pid).children()[0].kill()
            log = run.communicate(timeout=30)[1]
        finally:
            run.kill()
    assert run.returncode == 1 and "was killed" in log and "Run again to resume" in log and "Traceback" not in log
    assert len(job.output.read_text().splitlines()) == 101


def test_faulty_input_is_refused_before_anything_is_written(job):
    with pytest.raises(SystemExit, match="in.jsonl does not exist"):
        main(job.words)
    job.input.write_text(request("a", prompt="a") * 2 + "{oops\n")
    with pytest.raises(SystemExit, match="(?s)Line 2 repeats the custom_id.*Line 3 is not valid JSON"):
        main(job.words)
    assert not job.output.exists()


@pytest.mark.parametrize("content", [b"my notes", b"[1]\n", request("a").encode(), ANSWER.replace(b'"a"', b'"z"')])
def test_file_that_is_not_this_inputs_output_is_left_alone(tmp_path, content):
    (path := tmp_path / "out.jsonl").write_bytes(content)
    with pytest.raises(StartupError, match="Line 1 of .* is not an answer to this input"):
        OutputFile(path, {"a"})
    assert path.read_bytes() == content


@pytest.mark.parametrize("content", [ANSWER, b"\xef\xbb\xbf" + ANSWER + b"\r\n\r\n", ANSWER + b'\n{"i'])
def test_output_resumes_however_it_was_last_saved(tmp_path, content):
    (path := tmp_path / "out.jsonl").write_bytes(content)
    output = OutputFile(path, {"a", "b"})
    asyncio.run(output.record(LineResult(2, True, ANSWER.replace(b'"a"', b'"b"') + b"\n")))
    output.close()
    assert output.answered == {"a"}
    assert [json.loads(line)["custom_id"] for line in path.read_text("utf-8-sig").split()] == ["a", "b"]
