"""Images and videos through every API of a real server, whose model is a tiny Qwen2.5-VL."""

import struct
import sys
import zlib

import pytest
import transformers
from PIL import Image

from banyan.engine import Engine
from banyan.protocol.messages import RequestError
from checkpoints import BOS_ID
from limits.costs import MB, measure
from serving import Server
from vision.hosts import Host
from vision_checkpoints import IMAGE_ID, VIDEO_ID, Reference, data_url, encoded, noise, saved, write_vision_checkpoint

CHAT = "/v1/chat/completions"
WIDE, TALL = noise(61, 33), noise(20, 45, 1)
FRAMES = [noise(40, 24, seed) for seed in range(4)]
IMAGE, VIDEO = "<|vision_start|><image><|vision_end|>", "<|vision_start|><video><|vision_end|>"
GREEDY = {"temperature": 0, "ignore_eos": True, "logit_bias": {IMAGE_ID: -100, VIDEO_ID: -100}}
NATIVE = GREEDY | {"max_new_tokens": 6}


def header(width, height):
    """The start of a PNG file."""
    fields = b"IHDR" + struct.pack(">II5B", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n\0\0\0\x0d" + fields + struct.pack(">II", zlib.crc32(fields), 1000) + b"IDAT"


LARGEST_HEADER = header(8192, 8192)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_vision_checkpoint(tmp_path_factory.mktemp("vision"), "qwen2.5-vl")


@pytest.fixture(scope="module")
def host():
    with Host() as host:
        yield host


@pytest.fixture(scope="module")
def server(model, host):
    flags = "--device", "cpu", "--max-total-tokens", 4096, "--page-size", 4, "--chunked-prefill-size", 32
    limits = "--allowed-media-domains", host.name, "--limit-mm-per-prompt", '{"video": 1}'
    with Server(model, *flags, *limits, "--max-running-requests", 8) as server:
        yield server


@pytest.fixture(scope="module")
def expected(model):
    """The prompt's ids, and the ids and text that transformers answers with."""
    reference = Reference(model)

    def answer(*prompt):
        inputs, output = reference.inputs(*prompt), []
        for _ in range(6):
            logprobs = reference.logprobs(inputs, [*output, 0])[-1]
            logprobs[[IMAGE_ID, VIDEO_ID]] -= 100
            output.append(logprobs.argmax().item())
        return inputs["input_ids"][0].tolist(), output, reference.tokenizer.decode(output, skip_special_tokens=True)

    return answer


def turn(text):
    return f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"


def text(words):
    return {"type": "text", "text": words}


def image(source):
    return {"type": "image_url", "image_url": {"url": source if isinstance(source, str) else data_url(source)}}


def block(picture):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded(picture)}}


def chat(server, *content, **fields):
    messages = [{"role": "user", "content": list(content)}]
    return server.post(CHAT, messages=messages, max_tokens=6, return_token_ids=True, **GREEDY | fields)


def test_every_api_gives_transformers_answer_to_two_images(server, expected, host):
    prompt = turn(f"{IMAGE}and{IMAGE}")
    prompt_ids, output_ids, answer = expected(prompt, [WIDE, TALL])
    link = host.serve("/tall.png", saved(TALL))
    client, common = server.openai(), {"model": server.model, "extra_body": GREEDY}

    messages = [{"role": "user", "content": [image(WIDE), text("and"), image(link)]}]
    reply = client.chat.completions.create(messages=messages, max_tokens=6, n=2, **common)
    assert [choice.message.content for choice in reply.choices] == [answer] * 2
    assert server.post("/tokenize", messages=messages)["tokens"] == prompt_ids

    images = [{"type": "input_image", "image_url": url} for url in (data_url(WIDE), link)]
    given = [{"role": "user", "content": [images[0], {"type": "input_text", "text": "and"}, images[1]]}]
    response = client.responses.create(input=given, max_output_tokens=6, **common)
    assert response.output_text == answer
    assert response.usage.input_tokens_details.cached_tokens == (len(prompt_ids) - 1) // 4 * 4
    assert client.responses.input_items.list(response.id).data[0].content[2].image_url == link
    later = client.responses.create(input="More.", previous_response_id=response.id, max_output_tokens=1, **common)
    assert later.usage.input_tokens_details.cached_tokens >= len(prompt_ids) // 4 * 4

    claude = server.anthropic().messages
    linked = {"type": "image", "source": {"type": "url", "url": link}}
    messages = [{"role": "user", "content": [block(WIDE), text("and"), linked]}]
    assert claude.create(messages=messages, max_tokens=6, **common).content[0].text == answer
    assert claude.count_tokens(messages=messages, model=server.model).input_tokens == len(prompt_ids)

    native = server.post("/generate", text=prompt, image_data=[encoded(WIDE), {"url": link}], sampling_params=NATIVE)
    assert native["output_ids"] == output_ids
    assert server.request("/model_info")[1]["has_image_understanding"] is True


def test_batch_has_each_prompts_own_images(server, expected):
    prompts = [("a <image>", [WIDE]), ("plain", []), ("<image> or <image>", [TALL, WIDE])]
    ids = [server.post("/tokenize", prompt=prompt)["tokens"] for prompt, _ in prompts]
    images = [data_url(WIDE), None, [data_url(TALL), data_url(WIDE)]]
    replies = server.post("/generate", input_ids=ids, image_data=images, sampling_params=NATIVE)
    assert [reply["output_ids"] for reply in replies] == [expected(*prompt)[1] for prompt in prompts]


def test_video_is_the_same_however_its_frames_come(server, expected):
    prompt_ids, output_ids, answer = expected(turn(VIDEO + "What?"), [], FRAMES)
    animation = saved(FRAMES[0], save_all=True, append_images=FRAMES[1:], duration=500)
    joined = "data:video/jpeg;base64," + ",".join(map(encoded, FRAMES))
    parts = [{"type": "video_url", "video_url": {"url": url}} for url in (data_url(animation), joined)]
    for part in *parts, {"type": "video", "video": list(map(data_url, FRAMES))}:
        reply = chat(server, part, text("What?"))
        assert (reply["usage"]["prompt_tokens"], reply["choices"][0]["response_token_ids"]) == (
            len(prompt_ids),
            output_ids,
        )
    given = [{"role": "user", "content": [{"type": "input_video", "video_url": joined}, text("What?")]}]
    assert (
        server.post("/v1/responses", input=given, max_output_tokens=6, **GREEDY)["output"][0]["content"][0]["text"]
        == answer
    )
    for video in joined, [list(map(encoded, FRAMES))]:
        native = server.post("/generate", text=turn(VIDEO + "What?"), video_data=video, sampling_params=NATIVE)
        assert native["output_ids"] == output_ids


def test_image_in_a_tool_result_reaches_the_model(server):
    def answers(picture):
        ask, common = {"role": "user", "content": "Look."}, GREEDY | {"max_tokens": 6}
        call = {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "look", "arguments": "{}"}}]}
        result = {"role": "tool", "tool_call_id": "c", "content": [text("Here."), image(picture)]}
        yield server.post(CHAT, messages=[ask, call, result], **common)["choices"][0]["message"]["content"]
        call = {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "look", "input": {}}]}
        result = {"type": "tool_result", "tool_use_id": "c", "content": [text("Here."), block(picture)]}
        messages = [ask, call, {"role": "user", "content": [result]}]
        yield server.post("/v1/messages", messages=messages, **common)["content"][0]["text"]
        call = {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"}
        output = [text("Here."), {"type": "input_image", "image_url": data_url(picture)}]
        result = {"type": "function_call_output", "call_id": "c", "output": output}
        yield server.post("/v1/responses", input=[ask, call, result], **common)["output"][0]["content"][0]["text"]

    [first], [second] = set(answers(WIDE)), set(answers(noise(61, 33, 5)))
    assert first != second


def test_typed_placeholder_is_one_token_and_takes_no_image(server, expected):
    typed = server.post("/tokenize", prompt="<image> <video>")["tokens"]
    before, after = (server.post("/tokenize", prompt=part)["tokens"] for part in turn("|").split("|<|im_end|>"))
    shown = expected(IMAGE, [WIDE])[0]
    content = [text("<image> <video>"), image(WIDE), text("<image> <video>")]
    ids = server.post("/tokenize", messages=[{"role": "user", "content": content}])["tokens"]
    assert ids[: -len(after) - 1] == before + typed + shown + typed
    assert chat(server, *content)["usage"]["completion_tokens"] == 6
    assert chat(server, text("<image>"))["usage"]["completion_tokens"] == 6


def test_bad_images_get_a_400_that_names_them(server, tmp_path):
    (local := tmp_path / "a.png").write_bytes(saved(WIDE))
    clip = {"type": "video", "video": [data_url(WIDE)]}
    with Host() as unlisted:
        cases = [
            ([image(saved(WIDE)[:-200])], "is damaged"),
            ([image(b"plain text")], "is not a PNG"),
            ([image("data:image/png;base64,a*b")], "base64 is damaged"),
            ([image(saved(Image.new("1", (9000, 9000))))], "--max-image-pixels is 67,108,864"),
            ([image(str(local))], "Local files are never read"),
            ([image(local.as_uri())], "Local files are never read"),
            ([image(unlisted.serve("/a.png", saved(WIDE)))], "--allowed-media-domains does not list"),
            ([{"type": "video", "video": []}], "from 1 to 10,000 frames"),
            ([clip, clip], "at most 1 of the type video"),
        ]
        for content, message in cases:
            status, reply = server.request(CHAT, {"messages": [{"role": "user", "content": content}]})
            assert status == 400 and message in reply["error"]["message"], reply
            assert reply["error"]["param"] == f"messages[0].content[{len(content) - 1}]"
        assert not unlisted.asked
    for count in 60, 500:
        status, reply = server.request(CHAT, {"messages": [{"role": "user", "content": [image(WIDE)] * count}]})
        assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")
    status, reply = server.request("/generate", {"text": "<image><image>", "image_data": encoded(WIDE)})
    assert status == 400 and "2 of the placeholder <image>, for 1" in reply["error"]["message"]
    assert chat(server, image(WIDE))["usage"]["completion_tokens"] == 6


def undecodable(count):
    """Different images of the largest size, which end after their headers. To decode one is to fail."""
    return [data_url(LARGEST_HEADER + b"%d" % number) for number in range(count)]


def batch(images):
    """A prompt for each."""
    return {"input_ids": [[IMAGE_ID]] * len(images), "image_data": images, "sampling_params": {"max_new_tokens": 1}}


def conversation(*content):
    return {"messages": [{"role": "user", "content": list(content)}], "max_tokens": 1}


def just_past():
    past = [*undecodable(64), data_url(noise(1, 1))]
    videos = {"input_ids": [[VIDEO_ID]] * 4 + [[IMAGE_ID]], "image_data": [None] * 4 + past[-1:]}
    videos["video_data"] = [[past[first : first + 16]] for first in range(0, 64, 16)] + [None]
    shared = {"input_ids": [[IMAGE_ID]] * 4096, "image_data": "A" * (524_288 + 1)}
    return {
        "pixels": (CHAT, conversation(*map(image, past)), "4,294,967,296 pixels"),
        "pixels of a batch": ("/generate", batch(past), "4,294,967,296 pixels"),
        "pixels of videos": ("/generate", videos, "4,294,967,296 pixels"),
        "pixels of one video": (CHAT, conversation({"type": "video", "video": past[-17:]}), "1,073,741,824"),
        "pixels of one image": (CHAT, conversation(image(header(8192, 8193))), "is 67,108,864"),
        "sides": (CHAT, conversation(image(noise(1, 201))), "at most 200 times"),
        "frames": (CHAT, conversation({"type": "video", "video": ["A"] * 10_001}), "1 to 10,000 frames"),
        "images": ("/generate", batch([["A"] * 32_768, ["A"] * 32_769]), "at most 65,536 images"),
        "characters": ("/generate", shared, "at most 2,147,483,648 characters"),
    }


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("name", just_past())
def test_images_just_past_a_limit_are_refused_before_any_is_decoded(server, name):
    path, body, words = just_past()[name]
    cost = measure(server, path, body)
    print(f"{name}: {cost}")
    assert cost.status == 400 and words in cost.start.decode(), cost.start
    assert cost.seconds < 1 and cost.memory < 100 * MB and cost.longest_gap < 0.25


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_scaled_pixels_just_past_their_limit_are_refused(tmp_path):
    side = 512
    model = write_vision_checkpoint(tmp_path, "qwen2.5-vl")
    config = transformers.AutoConfig.from_pretrained(model)
    config.text_config.max_position_embeddings = 8192
    config.save_pretrained(model)
    scaling = "--mm-process-config", f'{{"max_pixels": {side * side}}}'
    with Server(model, "--device", "cpu", "--max-total-tokens", 8192, *scaling) as server:
        count = (1 << 30) // (3 * side * side) + 1
        body = batch([None] * count) | {"image_data": data_url(Image.new("RGB", (side, side)))}
        cost = measure(server, "/generate", body)
    assert cost.status == 400 and "more than 1,073,741,824 bytes" in cost.start.decode(), cost.start
    assert cost.seconds < 1 and cost.memory < 100 * MB and cost.longest_gap < 0.25, cost


def test_repeated_and_cached_images_add_no_pixels(server):
    def refusal(*images):
        return server.request(CHAT, conversation(*map(image, images)))[1]["error"]["code"]

    full, small = undecodable(64), noise(9, 9, 21)
    assert refusal(*full, *full) == "invalid_image"  # so decoding has begun
    assert refusal(*full, small) == "context_length_exceeded"
    chat(server, image(small))
    assert refusal(*full, small) == "invalid_image"


def test_history_with_too_many_pixels_is_an_overflow_that_clients_recover_from(server):
    old = undecodable(65)
    blocks = [{"type": "image", "source": {"type": "url", "url": url}} for url in old]
    status, reply = server.request("/v1/messages", conversation(*blocks))
    assert status == 400 and reply["error"]["message"].startswith("prompt is too long")

    history = [
        {"role": "user", "content": [{"type": "input_image", "image_url": url} for url in old]},
        {"role": "assistant", "content": "Seen."},
        {"role": "user", "content": "Go on."},
    ]
    body = {"input": history, "max_output_tokens": 1}
    assert server.request("/v1/responses", body)[1]["error"]["code"] == "context_length_exceeded"
    assert server.post("/v1/responses", **body, truncation="auto")["usage"]["output_tokens"] == 1


def test_engine_takes_pil_images_and_bytes_and_fetches_nothing_unasked(model, expected, host):
    with Engine(model, device="cpu", max_total_tokens=2048) as engine:
        replies = engine.generate(["<image>?", "<image>!"], NATIVE, image_data=[WIDE, saved(TALL)])
        assert [reply["output_ids"] for reply in replies] == [
            expected("<image>?", [WIDE])[1],
            expected("<image>!", [TALL])[1],
        ]
        assert (
            engine.generate("<video>", NATIVE, video_data=[FRAMES])["output_ids"] == expected("<video>", [], FRAMES)[1]
        )
        with pytest.raises(RequestError, match="fetches none without --allowed-media-domains"):
            engine.chat([{"role": "user", "content": [image(host.serve("/unasked.png", saved(WIDE)))]}])
    assert "/unasked.png" not in host.asked


@pytest.mark.slow
def test_template_that_leaves_the_first_token_to_the_tokenizer_gets_it_as_in_transformers(tmp_path):
    write_vision_checkpoint(tmp_path, "llava")
    transformers.AutoTokenizer.from_pretrained(tmp_path, add_bos_token=True).save_pretrained(tmp_path)
    ids = Reference(tmp_path).inputs(turn(IMAGE), [WIDE])["input_ids"][0].tolist()
    with Engine(tmp_path, device="cpu", max_total_tokens=2048) as engine:
        assert engine.request("/tokenize", messages=[{"role": "user", "content": [image(WIDE)]}])["tokens"] == ids
    assert ids[0] == BOS_ID
