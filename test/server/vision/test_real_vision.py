import pytest
import torch
import transformers
from PIL import Image, ImageDraw

from serving import Server
from vision_checkpoints import data_url

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What colour is the circle?"


def circle(colour):
    image = Image.new("RGB", (800, 190), "white")  # four tiles, and the whole
    ImageDraw.Draw(image).ellipse((320, 15, 480, 175), colour)
    return image


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_smolvlm_agrees_with_transformers_and_tells_images_apart():
    def ask(image):
        content = [{"type": "image_url", "image_url": {"url": data_url(image)}}, {"type": "text", "text": QUESTION}]
        fields = {"temperature": 0, "max_tokens": 12, "logprobs": True, "return_token_ids": True}
        reply = server.post("/v1/chat/completions", messages=[{"role": "user", "content": content}], **fields)
        return reply["choices"][0], reply["usage"]

    flags = "--device", "cpu", "--max-total-tokens", 4096, "--chunked-prefill-size", 200
    with Server(SMOLVLM, *flags) as server:
        (red, usage), (again, reused), (blue, other) = (ask(circle(colour)) for colour in ("red", "red", "blue"))
    assert "red" in red["message"]["content"].lower() and "blue" in blue["message"]["content"].lower()
    assert again["message"] == red["message"]
    assert reused["prompt_tokens_details"]["cached_tokens"] >= usage["prompt_tokens"] - 16
    assert other["prompt_tokens_details"]["cached_tokens"] == 0

    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM, backend="pil")
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    content = [{"type": "image"}, {"type": "text", "text": QUESTION}]
    prompt = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    inputs = processor(text=prompt, images=[circle("red")], return_tensors="pt")
    found = model.generate(
        **inputs, max_new_tokens=12, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    assert found.sequences[0, usage["prompt_tokens"] :].tolist() == red["response_token_ids"]
    exact = torch.cat(found.logits).log_softmax(-1).amax(-1).tolist()
    ours = [entry["logprob"] for entry in red["logprobs"]["content"]]
    print(red["message"]["content"], blue["message"]["content"], max(abs(a - b) for a, b in zip(ours, exact)))
    assert ours == pytest.approx(exact[: len(ours)], abs=1e-3)
