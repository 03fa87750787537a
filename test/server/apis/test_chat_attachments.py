"""What opencode adds to a chat's history."""

from apis.support import MIRROR


def test_image_that_follows_a_result_as_a_users_message_belongs_to_the_result(server):
    call = {"id": "c1", "type": "function", "function": {"name": "read", "arguments": "{}"}}
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
    messages = [
        {"role": "user", "content": "Go."},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "Read."},
        {"role": "user", "content": [{"type": "text", "text": "Attached media from tool result:"}, image]},
    ]
    prompt = server.post("/v1/chat/completions", messages=messages, **MIRROR)["choices"][0]["message"]["content"]
    assert "|tool c1: Read.\nAttached media from tool result:\n[This image is left out" in prompt
    assert prompt.count("user:") == 1
