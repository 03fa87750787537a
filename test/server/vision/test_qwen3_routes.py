"""Qwen 3.5 and Qwen3-VL behind the real server: screenshots in tools' results, and several ranks."""

import json
import shutil
from pathlib import Path

import pytest

from runner.draft_layers import write_seeing_model
from serving import Server
from vision.test_image_routes import GREEDY, NATIVE, TALL, WIDE, block, image, text
from vision_checkpoints import IMAGE_ID, VIDEO_ID, Reference, data_url, encoded, write_vision_checkpoint

pytestmark = pytest.mark.slow

TEMPLATE = Path(__file__).parents[2] / "data" / "templates" / "qwen3_8.jinja"
FLAGS = "--device", "cpu", "--page-size", 4, "--max-running-requests", 4
SCHEMA = {"type": "object", "properties": {}}
FUNCTION = {"name": "screenshot", "description": "Shows the screen.", "parameters": SCHEMA}
SCREENS = WIDE, TALL


def greedy(reference, *prompt):
    """The prompt's ids, and the six that transformers answers with."""
    inputs = reference.inputs(*prompt)
    output = []
    for _ in range(6):
        logprobs = reference.logprobs(inputs, [*output, 0])[-1]
        logprobs[[IMAGE_ID, VIDEO_ID]] -= 100
        output.append(logprobs.argmax().item())
    return inputs["input_ids"][0].tolist(), output


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return write_seeing_model(tmp_path_factory.mktemp("hybrid"), "qwen3.5-moe")


@pytest.fixture(scope="module")
def server(hybrid, tmp_path_factory):
    """With Qwen3.8's template and placeholders, and a context that holds its system prompt."""
    folder = shutil.copytree(hybrid, tmp_path_factory.mktemp("served") / "model")
    for path in folder.glob("tokenizer*.json"):
        path.write_text(path.read_text().replace("<image>", "<|image_pad|>").replace("<video>", "<|video_pad|>"))
    shutil.copy(TEMPLATE, folder / "chat_template.jinja")
    keys = json.loads((folder / "config.json").read_text())
    keys["text_config"]["max_position_embeddings"] = 4096
    (folder / "config.json").write_text(json.dumps(keys))
    drafts = "--speculative-algorithm", "NEXTN"
    with Server(folder, *FLAGS, "--max-total-tokens", 8192, "--chunked-prefill-size", 256, *drafts) as server:
        yield server


def chat_messages(screens, arguments="{}", show=image):
    messages = [{"role": "user", "content": "Look."}]
    for number, screen in enumerate(screens):
        call = {"id": f"call_{number}", "type": "function", "function": {"name": "screenshot", "arguments": arguments}}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": [text("Here:"), show(screen)]})
    return messages


def ask_chat(server, screens):
    """The prompt's tokens, how many of them were cached, and all the text of the reply."""
    tools = [{"type": "function", "function": FUNCTION}]
    reply = server.openai().chat.completions.create(
        model="default", messages=chat_messages(screens), tools=tools, max_tokens=6, extra_body=GREEDY
    )
    usage = reply.usage
    return usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, reply.choices[0].message.reasoning_content


def ask_responses(server, screens):
    items = [{"role": "user", "content": "Look."}]
    for number, screen in enumerate(screens):
        output = [{"type": "input_text", "text": "Here:"}, {"type": "input_image", "image_url": data_url(screen)}]
        items.append({"type": "function_call", "call_id": f"call_{number}", "name": "screenshot", "arguments": "{}"})
        items.append({"type": "function_call_output", "call_id": f"call_{number}", "output": output})
    tools = [{"type": "function", **FUNCTION}]
    reply = server.openai().responses.create(
        model="default", input=items, tools=tools, max_output_tokens=6, extra_body=GREEDY
    )
    return reply.usage.input_tokens, reply.usage.input_tokens_details.cached_tokens, reply.output[0].content[0].text


def ask_messages(server, screens):
    messages = [{"role": "user", "content": "Look."}]
    for number, screen in enumerate(screens):
        call = {"type": "tool_use", "id": f"call_{number}", "name": "screenshot", "input": {}}
        result = {"type": "tool_result", "tool_use_id": call["id"], "content": [text("Here:"), block(screen)]}
        messages += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    tools = [{"name": "screenshot", "description": FUNCTION["description"], "input_schema": SCHEMA}]
    reply = server.anthropic().messages.create(
        model="default", messages=messages, tools=tools, max_tokens=6, thinking={"type": "adaptive"}, extra_body=GREEDY
    )
    cached = reply.usage.cache_read_input_tokens
    return reply.usage.input_tokens + cached, cached, reply.content[0].thinking


@pytest.mark.parametrize("ask", [ask_chat, ask_responses, ask_messages])
def test_screenshots_in_results_give_transformers_answer_and_the_next_turn_resumes_behind_them(ask, server, hybrid):
    reference = Reference(hybrid)
    with server.open("/flush_cache", {}) as flushed:
        assert flushed.status == 200
    last_image_token = -1
    for screens in SCREENS[:1], SCREENS:
        rendered = reference.tokenizer.apply_chat_template(
            chat_messages(screens, arguments={}, show=lambda _: {"type": "image"}),
            tools=[{"type": "function", "function": FUNCTION}],
            chat_template=TEMPLATE.read_text(),
            add_generation_prompt=True,
            tokenize=False,
        )
        prompt_ids, output_ids = greedy(reference, rendered.replace("<|image_pad|>", "<image>"), screens)
        prompt_tokens, cached_tokens, reasoning = ask(server, screens)
        assert prompt_tokens == len(prompt_ids) and cached_tokens > last_image_token
        assert reasoning.strip() == reference.tokenizer.decode(output_ids, skip_special_tokens=True).strip() != ""
        last_image_token = max(index for index, token in enumerate(prompt_ids) if token == IMAGE_ID)


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("qwen3.5-moe", "--tp-size 2 --speculative-algorithm NEXTN --enable-hierarchical-cache"),
        ("qwen3-vl", "--tp-size 2 --enable-sp-layernorm"),
        ("qwen3-vl", "--pp-size 2 --pp-layer-partition 1,2"),
    ],
)
def test_ranks_give_transformers_answer_with_the_tower_in_slices(family, flags, hybrid, tmp_path):
    folder = hybrid if family == "qwen3.5-moe" else write_vision_checkpoint(tmp_path, family)
    prompt = "See <image> and <image>."
    _, answer = greedy(Reference(folder), prompt, SCREENS)
    sizes = "--max-total-tokens", 1024, "--chunked-prefill-size", 17, "--prefill-stall-ms", 0.001
    with Server(folder, *FLAGS, *sizes, *flags.split()) as server:
        for _ in range(2):
            images = list(map(encoded, SCREENS))
            replies = server.post("/generate", text=prompt, image_data=images, sampling_params=NATIVE | {"n": 2})
            assert [reply["output_ids"] for reply in replies] == [answer] * 2
