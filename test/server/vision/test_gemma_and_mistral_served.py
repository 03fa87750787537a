"""Real servers of Gemma 3, Gemma 4 and Mistral 3, with their published templates."""

import pytest

from checkpoints import BOS_ID
from gemma_mistral_checkpoints import Reference, write_with_tower
from serving import Server
from transfer.pairs import Pair
from vision.test_image_routes import CHAT, TALL, WIDE, block, image, text
from vision_checkpoints import IMAGE_ID, VIDEO_ID, VISION_VOCAB_SIZE, data_url, encoded

pytestmark = pytest.mark.slow

# With pages of one token, a repeated prompt hits up to its last token, even if an image ends just before that.
FLAGS = "--device", "cpu", "--max-total-tokens", 4096, "--page-size", 1, "--chunked-prefill-size", 48
FLAGS += "--max-running-requests", 4
SPECIAL_IDS = list(range(BOS_ID, VISION_VOCAB_SIZE))  # they leave no text to compare
GREEDY = {"temperature": 0, "logit_bias": dict.fromkeys(SPECIAL_IDS, -100)}
NATIVE = GREEDY | {"max_new_tokens": 6}
CALL_ID = "abcdefghi"
SYSTEM = {"role": "system", "content": "Be brief."}  # in place of the long one in Mistral's template
ASK = {"role": "user", "content": "Look."}


def greedy_answer(reference, prompt, images):
    inputs, output = reference.inputs(prompt, images), []
    for _ in range(6):
        logprobs = reference.logprobs(inputs, [*output, 0])[-1]
        logprobs[SPECIAL_IDS] -= 100
        output.append(logprobs.argmax().item())
    return inputs["input_ids"][0].tolist(), output


def chat_messages(*result, arguments="{}"):
    call = {"id": CALL_ID, "type": "function", "function": {"name": "look", "arguments": arguments}}
    answered = {"role": "tool", "tool_call_id": CALL_ID, "content": list(result)}
    return [SYSTEM, ASK, {"role": "assistant", "tool_calls": [call]}, answered]


@pytest.mark.parametrize(
    ("name", "template", "shows_images_in_results"),
    [
        ("gemma 3", "gemma3", False),
        ("gemma 4, experts", "gemma4_v10", True),
        ("gemma 4, small", "gemma4", False),
        ("mistral 3", "mistral_medium_3_5", True),
    ],
)
def test_image_in_a_tool_result_is_read_on_every_api_and_then_cached(name, template, shows_images_in_results, tmp_path):
    reference = Reference(write_with_tower(tmp_path, name, template=template))
    with Server(tmp_path, *FLAGS) as server:
        if shows_images_in_results:
            messages = chat_messages(text("Here."), {"type": "image"}, arguments={})
            prompt = reference.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        else:  # the image then stands where more of the result's text would
            ids = server.post("/tokenize", messages=chat_messages(text("Here.IMAGE")))["tokens"]
            prompt = reference.tokenizer.decode(ids).replace("IMAGE", "<image>")
        prompt_ids, output_ids = greedy_answer(reference, prompt, [WIDE])
        all_but_the_end = len(prompt_ids) - 1

        messages = chat_messages(text("Here."), image(WIDE))
        assert server.post("/tokenize", messages=messages)["tokens"] == prompt_ids
        [choice] = server.post(CHAT, messages=messages, max_tokens=6, return_token_ids=True, **GREEDY)["choices"]
        assert choice["response_token_ids"] == output_ids

        call = {"type": "function_call", "call_id": CALL_ID, "name": "look", "arguments": "{}"}
        output = [text("Here."), {"type": "input_image", "image_url": data_url(WIDE)}]
        result = {"type": "function_call_output", "call_id": CALL_ID, "output": output}
        response = server.post("/v1/responses", input=[SYSTEM, ASK, call, result], max_output_tokens=6, **GREEDY)
        assert response["output"][0]["content"][0]["text"] == choice["message"]["content"]
        assert response["usage"]["input_tokens_details"]["cached_tokens"] == all_but_the_end

        call = {"role": "assistant", "content": [{"type": "tool_use", "id": CALL_ID, "name": "look", "input": {}}]}
        result = {"type": "tool_result", "tool_use_id": CALL_ID, "content": [text("Here."), block(WIDE)]}
        turns = [ASK, call, {"role": "user", "content": [result]}]
        message = server.post("/v1/messages", system=SYSTEM["content"], messages=turns, max_tokens=6, **GREEDY)
        assert message["content"][0]["text"] == choice["message"]["content"]
        assert message["usage"]["cache_read_input_tokens"] == all_but_the_end

        later = [*messages, {"role": "assistant", "content": "A cat."}, {"role": "user", "content": [image(TALL)]}]
        usage = server.post(CHAT, messages=later, max_tokens=1)["usage"]
        last_image_token = max(index for index, token in enumerate(prompt_ids) if token in (IMAGE_ID, VIDEO_ID))
        assert usage["prompt_tokens_details"]["cached_tokens"] > last_image_token


def two_images(folder, name):
    """A body for /generate, and transformers' answer to it."""
    reference = Reference(write_with_tower(folder, name))
    prompt = reference.spelled("See <image> and <image>.")
    body = {"text": prompt, "image_data": [encoded(WIDE), encoded(TALL)], "sampling_params": NATIVE}
    return body, greedy_answer(reference, prompt, [WIDE, TALL])[1]


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("gemma 3", "--tp-size 2"),
        ("gemma 4, experts", "--tp-size 2"),
        ("gemma 4, small and bidirectional", "--pp-size 2 --pp-layer-partition 1,4"),
        ("mistral 3", "--tp-size 2"),
    ],
)
def test_two_ranks_give_transformers_answer(name, flags, tmp_path):
    body, answer = two_images(tmp_path, name)
    with Server(tmp_path, *FLAGS, *flags.split()) as server:
        assert [server.post("/generate", **body)["output_ids"] for _ in range(2)] == [answer] * 2


def test_decode_server_goes_on_from_an_image_at_the_prompts_end(tmp_path):
    body, answer = two_images(tmp_path, "gemma 4, experts")
    with Pair(tmp_path, *FLAGS) as pair:
        assert pair.generate(body)["output_ids"] == answer
