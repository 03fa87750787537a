import codecs
import gzip
import json

import pytest

from banyan.batches.input_file import InputFile

URL = "/v1/completions"
PROMPTS = ["Tromsø 雪 🧭", "one\u2028line\x85still", "plain"]


def request(custom_id, prompt="x", **fields):
    line = {"custom_id": custom_id, "method": "POST", "url": URL, "body": {"prompt": prompt}} | fields
    return json.dumps(line, ensure_ascii=False)


CLEAN = "".join(request(f"id{i}", prompt) + "\n" for i, prompt in enumerate(PROMPTS))


def saved(tmp_path, content, **limits):
    path = tmp_path / "input.jsonl"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return InputFile(path, [URL], **{"max_characters": 1000} | limits)


def faults(source):
    return [(error.line, error.code) for error in source.check()[1]]


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(CLEAN, id="clean"),
        pytest.param(CLEAN.encode("utf-8-sig"), id="byte-order mark"),
        pytest.param(CLEAN.replace("\n", "\r\n"), id="CRLF"),
        pytest.param(CLEAN.replace("\n", "\r"), id="CR"),
        pytest.param(CLEAN.replace("\n", "\r\r\n"), id="CRLF converted twice"),
        pytest.param(CLEAN.replace("\n", "\r\n").encode("utf-16"), id="PowerShell"),
        pytest.param(codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"), id="UTF-16 BE"),
        pytest.param(CLEAN.encode("utf-16-le"), id="UTF-16 with no mark"),
        pytest.param(CLEAN.encode("utf-32"), id="UTF-32"),
        pytest.param("\n \n" + CLEAN.replace("\n", " \t\n\n"), id="blank lines"),
        pytest.param(CLEAN[:-1], id="no final newline"),
        pytest.param("\ufeff" + CLEAN.replace("\n", "\n\ufeff") + "\x1a", id="joined by copy"),
    ],
)
def test_file_as_people_save_it_reads_like_a_clean_one(tmp_path, content):
    source = saved(tmp_path, content)
    assert source.check() == (3, [])
    assert [(line.custom_id, line.body) for line in source.lines()] == [
        (f"id{i}", {"prompt": prompt}) for i, prompt in enumerate(PROMPTS)
    ]


@pytest.mark.parametrize(
    ("line", "code", "words"),
    [
        ('  {"custom_id": oops}', "invalid_json_line", "column 17, 'oops}'"),
        (request("b") + request("c"), "invalid_json_line", "not valid JSON"),
        ("[" * 900, "invalid_json_line", "not valid JSON"),
        ("{", "invalid_json_line", "one line"),
        (f"[{request('b')}]", "invalid_json_line", "not a JSON object"),
        (request("a"), "duplicate_custom_id", "'a' of line 1"),
        (request(None), "missing_required_parameter", "no custom_id"),
        (request(["b"]), "invalid_custom_id", "1 to 512"),
        (request(""), "invalid_custom_id", "1 to 512"),
        (request("b", method="GET"), "invalid_method", "POST"),
        (request("b", url="/v1/embeddings"), "invalid_url", URL),
        (request("b", url=[]), "invalid_url", URL),
        (request("b", body="hi"), "invalid_body", "object"),
        (request("b", "x" * 5000), "line_too_long", "1,000"),
    ],
)
def test_bad_line_is_reported_with_its_number_and_spares_its_neighbours(tmp_path, line, code, words):
    _, errors = saved(tmp_path, f"{request('a')}\r\n\r\n{line}\r\n{request('z')}\r\noops").check()
    assert [(error.line, error.code) for error in errors] == [(3, code), (5, "invalid_json_line")]
    assert str(errors[0]).startswith("Line 3 ") and words in str(errors[0])


def test_text_in_an_unknown_encoding_is_refused_rather_than_guessed(tmp_path):
    assert faults(saved(tmp_path, f"{request('a')}\n{request('b', 'café')}".encode("cp1252"))) == [
        (2, "invalid_encoding")
    ]
    assert faults(saved(tmp_path, CLEAN.encode("utf-16")[:-3])) == [(3, "invalid_encoding")]


def test_faults_of_the_whole_file_have_no_line(tmp_path):
    assert faults(saved(tmp_path, "")) == faults(saved(tmp_path, "\ufeff\r\n")) == [(None, "empty_file")]
    assert faults(saved(tmp_path, gzip.compress(CLEAN.encode()))) == [(None, "invalid_file_format")]


def test_requests_and_reported_faults_are_capped(tmp_path):
    assert faults(saved(tmp_path, CLEAN, max_lines=3)) == []
    assert faults(saved(tmp_path, CLEAN, max_lines=2)) == [(3, "too_many_tasks")]
    assert faults(saved(tmp_path, request("a", [[]] * 200_000), max_characters=1 << 20)) == [(1, "line_too_long")]
    assert len(faults(saved(tmp_path, "oops\n" * 500))) == 100
