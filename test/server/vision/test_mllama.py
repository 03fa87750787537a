"""Llama 3.2 Vision under the real reader, scheduler and runner, against transformers. With a GPU, these run there."""

import random

import pytest
import torch
import transformers

from banyan.protocol.messages import RequestError
from banyan_kernel.attention.worklist import KernelLane, WorkPlanner
from checkpoints import TINY, VOCAB_SIZE, randomize, write_tokenizer
from runner.driving import ON_GPU, tokens_of
from serving import Server
from vision.test_vision_models import TOLERANCE, Rig, cached
from vision_checkpoints import IMAGE_ID, data_url, noise

WIDE, TALL, SQUARE, SMALL = noise(61, 20), noise(20, 45, 1), noise(40, 40, 2), noise(9, 9, 3)
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<|image|>' }}{% endfor %}{% endfor %}"
)


def write_mllama(folder, original_format=True, **text):
    text = {k: v for k, v in TINY.items() if k != "head_dim"} | {"pad_token_id": 0, "num_hidden_layers": 5} | text
    vision = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 3, "num_global_layers": 1}
    vision |= {"attention_heads": 2, "image_size": 16, "patch_size": 4}
    vision |= {"intermediate_layers_indices": [0, 2], "vision_output_dim": 48}
    config = transformers.MllamaConfig(
        vision_config=vision, text_config=text | {"cross_attention_layers": [1, 3]}, image_token_index=IMAGE_ID
    )
    model = transformers.MllamaForConditionalGeneration(config)
    randomize(model)
    for name, parameter in model.named_parameters():
        if name.endswith("gate"):
            parameter.data += 0.7
    model.model.vision_model.patch_embedding.weight.data *= 0.3
    model.save_pretrained(folder, save_original_format=original_format)
    transformers.MllamaImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(folder)
    write_tokenizer(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<|image|>"], special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return folder


class Reference:
    """transformers lets tokens before the first image attend to every image, where Meta's code gives them nothing."""

    def __init__(self, folder):
        load = transformers.MllamaForConditionalGeneration.from_pretrained
        self.model = load(folder, dtype=torch.float32, attn_implementation="eager").requires_grad_(False)
        parts = transformers.MllamaImageProcessorPil, transformers.AutoTokenizer
        self.processor = transformers.MllamaProcessor(*(part.from_pretrained(folder) for part in parts))
        self._first = 0
        for layer in self.model.model.language_model.layers[1::2]:
            layer.cross_attn.register_forward_hook(self._blind)

    def _blind(self, module, inputs, outputs):
        outputs[0][:, : self._first] = 0

    def logprobs(self, text, images, output_ids):
        inputs = dict(self.processor(text=text, images=[images] if images else None, return_tensors="pt"))
        prompt = inputs["input_ids"][0].tolist()
        inputs |= {"input_ids": torch.tensor([prompt + output_ids[:-1]]), "attention_mask": None}
        if images:
            mask, self._first = inputs["cross_attention_mask"], prompt.index(IMAGE_ID)
            inputs["cross_attention_mask"] = torch.cat([mask] + [mask[:, -1:]] * (len(output_ids) - 1), 1)
        return prompt, self.model(**inputs).logits[0].log_softmax(-1)

    def error(self, text, images, request, rows):
        prompt, exact = self.logprobs(text, images, tokens_of(rows))
        entries = (rows[0].opening.prompt_logprobs or []) + [entry for row in rows for entry in row.logprobs or []]
        ours = torch.tensor([[logprob for _, logprob in entry.chosen] for entry in entries])
        scored = len(prompt) - 1 if request.logprobs.prompt_start else 0
        assert request.token_ids == prompt and len(ours) == scored + request.sampling.max_tokens
        assert ours[:, VOCAB_SIZE:].max() < -9000
        return (ours[:, :VOCAB_SIZE] - exact[-len(ours) :]).abs().max()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_mllama(tmp_path_factory.mktemp("mllama"))


BOS = "<|endoftext|>"
TWO = f"{BOS}Look at <|image|> for a good long while, and then at <|image|>, which"
PROMPTS = [
    (f"{TWO} is tall.", [WIDE, TALL]),
    (f"{BOS}Only words.", []),
    (f"{TWO} differs from the first in its size.", [WIDE, TALL]),
    (f"{BOS}A<|image|><|image|><|image|> at once, then <|image|>", [SMALL, SQUARE, TALL, WIDE]),
    (f"<|image|>{BOS}Who is it?", [SQUARE]),  # here, transformers is as it comes
]


def errors(folder, dtype):
    rig, reference = Rig(folder, dtype, max_total_tokens=2048), Reference(folder)
    submits = [rig.requests(*prompt, scored=index == 0) for index, prompt in enumerate(PROMPTS)]
    outputs = rig.run(*submits, gap=[[]] * 4)
    assert rig.encodes == 4 and cached(outputs[2]) >= len(rig.tokenizer.encode(TWO)) - 8
    return [reference.error(*prompt, request, rows) for prompt, [request], rows in zip(PROMPTS, submits, outputs)]


def test_logits_are_transformers_chunked_cached_and_beside_other_requests(folder):
    assert max(errors(folder, "float32")) < TOLERANCE


@pytest.mark.gpu
def test_logits_in_half_precision_are_nearly_transformers(tmp_path):
    assert max(errors(write_mllama(tmp_path, False, hidden_size=256), "float16")) < 0.2


@pytest.mark.parametrize("seed", range(3))
def test_random_prompts_are_right_in_small_tiles_and_a_small_pool(folder, monkeypatch, seed):
    draw, reference, prompts = random.Random(seed), Reference(folder), []
    if not ON_GPU:  # whose own tiles are small
        planner = WorkPlanner(KernelLane(8, 16, 16), KernelLane(2, 12, 16), 1, [None, 300][seed % 2], 0)
        monkeypatch.setattr(WorkPlanner, "for_device", lambda *_, **__: planner)
    rig = Rig(folder, page_size=[1, 4, 64][seed], max_total_tokens=512, chunk=[13, 40, -1][seed])
    for count in draw.choices(range(4), k=5):
        text = "".join(draw.choice(["", "a", "some words " * 3]) + "<|image|>" for _ in range(count))
        prompts.append((f"{BOS}{text}{draw.choice(['', 'so?'])}", draw.choices([WIDE, TALL], k=count)))
    prompts += prompts[:2]
    submits = [rig.requests(*prompt, max_tokens=draw.choice([1, 5, 40])) for prompt in prompts]
    for prompt, [request], rows in zip(prompts, submits, rig.run(*submits, gap=[])):
        assert reference.error(*prompt, request, rows) < TOLERANCE


def test_another_image_gives_another_answer_and_no_reuse(folder):
    rig, reference, (text, _) = Rig(folder), Reference(folder), PROMPTS[-1]
    images = [SQUARE], [noise(40, 40, 9)], [SQUARE]
    submits = [rig.requests(text + " Say more.", each, n=2) for each in images]
    outputs = rig.run(*submits)
    assert [cached(rows) > 0 for rows in outputs[::2]] == [False, False, True] and rig.encodes == 2
    first, other, again = (torch.tensor(rows[0].logprobs[0].chosen) for rows in outputs[::2])
    assert (first - other).abs().max() > 0.1 > (first - again).abs().max()
    for index, rows in enumerate(outputs):
        request = submits[index // 2][index % 2]
        assert reference.error(text + " Say more.", images[index // 2], request, rows) < TOLERANCE


def test_image_that_the_tower_fails_on_ends_only_its_request_and_is_not_cached(folder):
    rig, reference = Rig(folder), Reference(folder)
    rig.spoils = lambda pixels: pixels.shape[-2:] == (32, 32)
    bad, good = rig.run(rig.requests(*PROMPTS[-1]) + (beside := rig.requests(*PROMPTS[0])))
    assert bad[-1].finish.reason == "error" and reference.error(*PROMPTS[0], beside[0], good) < TOLERANCE
    rig.spoils = lambda pixels: False
    [rows] = rig.run(again := rig.requests(*PROMPTS[-1]))
    assert reference.error(*PROMPTS[-1], again[0], rows) < TOLERANCE


def test_ngram_changes_no_output(folder):
    rigs, bias = [Rig(folder), Rig(folder, speculation="NGRAM")], {"40": 30, "41": 30}
    plain, drafted = (rig.run(*(rig.requests(*each, bias=bias, max_tokens=24) for each in PROMPTS[:2])) for rig in rigs)
    assert list(map(tokens_of, drafted)) == list(map(tokens_of, plain))
    assert any(row.verified and len(row.token_ids) > 1 for row in drafted[0])


def test_images_count_towards_the_context(folder):
    with pytest.raises(RequestError, match="maximum context length is 512 tokens.*Its images count as 512"):
        Rig(folder).requests("<|image|> " * 4, [SQUARE] * 4)


@pytest.mark.slow
def test_chat_with_two_images_answers_as_transformers_does(folder):
    images = [{"type": "image_url", "image_url": {"url": data_url(image)}} for image in (WIDE, TALL)]
    content = [images[0], {"type": "text", "text": "or"}, images[1]]
    with Server(folder, "--max-total-tokens", 2048) as server:
        options = {"messages": [{"role": "user", "content": content}], "temperature": 0, "max_tokens": 1}
        reply = server.post("/v1/chat/completions", model="m", logprobs=True, **options)
    prompt, exact = Reference(folder).logprobs(f"{BOS}user: <|image|>or<|image|>", [WIDE, TALL], [0])
    assert reply["usage"]["prompt_tokens"] == len(prompt)
    assert reply["choices"][0]["logprobs"]["content"][0]["logprob"] == pytest.approx(float(exact[-1].max()), abs=1e-3)
