"""Text files attached to messages, in chat and in Responses."""

import base64

import openai
import pytest

from apis.support import MIRROR, prompt_of

TEXT = "høyvann\n雪\n"
SHOWN = 'user: <file name="tide.txt">\nhøyvann\n雪\n</file>\nRead it.|assistant:'
PDF = b"%PDF-1.7\n\xe2\xe3"


def encoded(content, header="data:text/plain;base64,"):
    return header + base64.b64encode(content).decode()


def through_chat(client, file, *later):
    message = {"role": "user", "content": [{"type": "file", "file": file}, {"type": "text", "text": "Read it."}]}
    reply = client.chat.completions.create(model="m", messages=[message, *later], extra_body=MIRROR)
    return reply.choices[0].message.content


def through_responses(client, file, *later):
    message = {"role": "user", "content": [{"type": "input_file", **file}, {"type": "input_text", "text": "Read it."}]}
    return prompt_of(client, input=[message, *later])


pytestmark = pytest.mark.parametrize("ask", [through_chat, through_responses])


@pytest.mark.parametrize(
    "data",
    [
        encoded(TEXT.encode()),
        encoded(TEXT.encode(), header=""),
        encoded(TEXT.replace("\n", "\r\n").encode("utf-8-sig"), "data:application/octet-stream;base64,"),
        encoded(TEXT.encode("utf-16")),
        encoded(TEXT.encode("gb18030"), "data:text/csv;charset=gb18030;base64,"),
        "data:text/plain,h%C3%B8yvann%0A雪",
    ],
)
def test_file_reads_the_same_however_it_was_saved(server, ask, data):
    assert ask(server.openai(), {"filename": "tide.txt", "file_data": data}) == SHOWN


def test_upload_is_read_by_its_id(server, ask):
    client = server.openai()
    upload = client.files.create(file=("tide.txt", TEXT.encode()), purpose="user_data")
    assert ask(client, {"file_id": upload.id}) == SHOWN


@pytest.mark.parametrize(
    ("file", "words"),
    [
        ({"file_data": encoded(PDF)}, "is a PDF"),
        ({"file_data": encoded("høyvann".encode("cp1252"))}, "Save it as UTF-8"),
        ({"file_data": encoded(b"PK\x03\x04\x14\0\0\0")}, "only text files"),
        ({"file_data": "data:text/plain;charset=punycode,hyvann-bya"}, "not text in punycode"),
        ({"file_data": "plain text?"}, "must be base64"),
        ({"file_url": "https://example.invalid/a.txt"}, "No file is fetched"),
        ({"file_id": "file-gone"}, "no file 'file-gone'"),
    ],
)
def test_unreadable_file_is_refused_when_new_and_named_afterwards(server, ask, file, words):
    with pytest.raises(openai.APIStatusError, match=words) as refusal:
        ask(server.openai(), file)
    assert refusal.value.status_code < 500 and "[0].content[0]" in refusal.value.param
    assert "cannot be shown" in ask(server.openai(), file, {"role": "user", "content": "Never mind."})
