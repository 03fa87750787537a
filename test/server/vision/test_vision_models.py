"""Models that see, under the real reader, scheduler and runner. On a GPU, the same tests run its graphs."""

import functools
import json
from dataclasses import replace

import msgspec
import pytest
import torch
import transformers
from packaging.version import Version
from safetensors.torch import load_file, save_file

from banyan.frontend.encoder_validators import validator_for
from banyan.frontend.job import Job, Options, SamplingOptions
from banyan.hub.checkpoint import read_model_config
from banyan.media.families import find_vision
from banyan.media.parts import Media
from banyan.media.reader import MediaReader
from banyan.models.vision import packed
from banyan.protocol.messages import Logprobs, RequestExtras, Submit
from banyan.runner.model_runner import ModelRunner
from banyan.settings.config import LoraConfig, MediaConfig, SpeculationConfig, StartupError
from banyan.text.tokenizer import Tokenizer
from runner.driving import ON_GPU, configure, generate, tokens_of
from vision_checkpoints import (
    FAMILIES,
    IMAGE_ID,
    RECURRENT,
    VIDEO_ID,
    VISION_VOCAB_SIZE,
    Reference,
    data_url,
    noise,
    with_media,
    write_vision_checkpoint,
)

EVERYTHING = tuple(range(VISION_VOCAB_SIZE))
WIDE, TALL, OTHER = noise(61, 33), noise(20, 45, 1), noise(61, 33, 2)
QUESTION = "Who is it?"  # reaches past the page in which an image ends
ALONE = [[]] * 40  # turns in which a request ends
TOLERANCE = 2e-3 if ON_GPU else 1e-4  # cuDNN's convolutions round to TF32
HALF = pytest.param("float16", marks=pytest.mark.gpu)
TOLERANCES = {"float32": TOLERANCE, "float16": 0.2}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return functools.cache(lambda family: write_vision_checkpoint(tmp_path_factory.mktemp("vision"), family))


class Rig:
    """Counts the pictures that the tower encodes, and fails for those that `spoils` picks."""

    def __init__(self, folder, dtype="float32", speculation=None, lora=None, sections=(), stall_ms=1e9, **runner):
        options = {"chunk": 19, "page_size": 8, "max_total_tokens": 1024, "cuda_graph_max_bs": 16} | runner
        features = {"speculation": SpeculationConfig(speculation), "lora": lora or LoraConfig()} | dict(sections)
        config = configure(folder, dtype, **options)
        scheduler = replace(config.scheduler, prefill_stall_ms=stall_ms)  # by default, no tower's slice runs out
        self.config = config = replace(config, **{"scheduler": scheduler} | features)
        self.runner, self.tokenizer = ModelRunner(config), Tokenizer.load(config.model)
        self.reader = MediaReader(find_vision(read_model_config(config.model)), config, self.tokenizer)
        self.validator = validator_for(self.runner.capacity)(config.chat, self.runner.capacity, (), {})
        self.encodes, self.spoils = 0, lambda pixels: False
        self._encode, self.runner.loaded.vision.tower.encode = self.runner.loaded.vision.tower.encode, self._count

    def _count(self, pixels):
        mode = torch.cuda.get_sync_debug_mode() if ON_GPU else 0
        if mode:  # transformers' towers wait for the device
            torch.cuda.set_sync_debug_mode(0)
        try:
            self.encodes += len(pixels)
            return self._encode(pixels * float("nan") if self.spoils(pixels) else pixels)
        finally:
            if mode:
                torch.cuda.set_sync_debug_mode(mode)

    def requests(self, text, images=(), frames=(), fps=None, scored=False, bias=(), salt="", **options):
        media = [Media("image", (data_url(image),), "image") for image in images]
        media += [Media("video", tuple(map(data_url, frames)), "video", fps)] if frames else []
        ids, pictures = self.tokenizer.encode(text), ()
        if media:
            ordered = self.reader.in_prompt_order(ids, media, "text")
            ids, pictures = with_media(self.reader, ids, ordered, salt)
        bias = {str(IMAGE_ID): -100, str(VIDEO_ID): -100} | dict(bias)  # transformers would look for their pixels
        options = {"max_tokens": 6, "extras": RequestExtras(items=pictures) if pictures else None} | options
        job = Job(ids, Options(SamplingOptions(seed=0, logit_bias=bias), cache_salt=salt, **options))
        logprobs = Logprobs(0, EVERYTHING, 1 if scored else None)  # more than a client may ask for
        return [msgspec.structs.replace(each, logprobs=logprobs) for each in self.validator.requests(job, ids)]

    def run(self, *submits, gap=ALONE):
        requests = [request for submit in submits for request in submit]
        return generate(self.config, requests, self.runner, [t for each in submits for t in [[Submit(each)], *gap]])


def error(reference, inputs, request, rows):
    """The largest, in the logprobs of the whole vocabulary."""
    assert request.token_ids == inputs["input_ids"][0].tolist()
    entries = (rows[0].opening.prompt_logprobs or []) + [entry for row in rows for entry in row.logprobs or []]
    ours = torch.tensor([[logprob for _, logprob in entry.chosen] for entry in entries])
    assert len(ours) >= request.sampling.max_tokens
    return (ours - reference.logprobs(inputs, tokens_of(rows))[-len(ours) :]).abs().max()


def cached(rows):
    return rows[0].opening.cached_tokens


@pytest.mark.parametrize("dtype", ["float32", HALF])
@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in RECURRENT])
def test_logits_are_transformers_chunked_cached_and_beside_other_requests(family, dtype, checkpoint):
    rig, reference = Rig(checkpoint(family), dtype), Reference(checkpoint(family))
    text = "Look at <image> and then at <image>, which"
    prompts = [
        (text + " is tall.", [WIDE, TALL]),
        ("Only words.", []),
        (text + " differs from the first in its size.", [WIDE, TALL]),
        ("Look at <image>?", [WIDE]),
        ("<image> <image>", [noise(1, 1), noise(3, 3)]),
    ]
    submits = [rig.requests(*prompt, scored=index == 0) for index, prompt in enumerate(prompts)]
    outputs = rig.run(*submits, gap=[[]] * 5)
    for prompt, [request], rows in zip(prompts, submits, outputs):
        assert error(reference, reference.inputs(*prompt), request, rows) < TOLERANCES[dtype]
    assert cached(outputs[2]) >= submits[2][0].spans[-1].stop and cached(outputs[3]) > submits[3][0].spans[0].start


@pytest.mark.parametrize("family", ["qwen2-vl", "qwen2.5-vl"])
@pytest.mark.parametrize(("count", "fps"), [(5, 2), (4, 0.1)])
def test_video_has_transformers_logits(family, count, fps, checkpoint):
    if fps < 1 and Version(transformers.__version__) < Version("5.27"):
        pytest.skip("older transformers put the text after a long video among its positions")
    rig, reference = Rig(checkpoint(family)), Reference(checkpoint(family))
    prompt = "See <video> and <image> too.", [TALL], [noise(40, 24, seed) for seed in range(count)], fps
    [request] = submit = rig.requests(*prompt, scored=True)
    assert error(reference, reference.inputs(*prompt), request, *rig.run(submit)) < TOLERANCE


def test_windows_of_a_layer_share_one_attention_call(checkpoint, monkeypatch):
    rig, calls, attend = Rig(checkpoint("qwen2.5-vl")), [], packed.scaled_dot_product_attention
    monkeypatch.setattr(
        packed, "scaled_dot_product_attention", lambda q, *a, **k: calls.append(len(q)) or attend(q, *a, **k)
    )
    rig.run(rig.requests("<image>", [WIDE]))
    assert calls == [6, 1]  # 3 by 6 tokens in windows of 2 by 2, and then all together


def test_video_for_a_model_of_stills_is_its_frames(checkpoint):
    rig, reference, frames = Rig(checkpoint("llava")), Reference(checkpoint("llava")), [WIDE, OTHER]
    [request] = submit = rig.requests("See <image>.", frames=frames)
    assert error(reference, reference.inputs("See <image><image>.", frames), request, *rig.run(submit)) < TOLERANCE
    rig = Rig(checkpoint("idefics3"))
    [request] = rig.requests("<image>", frames=frames, fps=1 / 61)
    frame = "<fake_token_around_image><global-img><image><image><image><image><fake_token_around_image>"
    assert request.token_ids == rig.tokenizer.encode(f"\nFrame from 00:00:{frame}\nFrame from 01:01:{frame}\n\n")


@pytest.mark.parametrize("family", ["idefics3", "llava", "qwen2.5-vl"])
def test_repeated_image_is_neither_encoded_nor_prefilled_and_another_is_not_reused(family, checkpoint):
    rig, text = Rig(checkpoint(family), page_size=4), "Some words that come first. <image>"
    first, again, reworded = (
        rig.requests(text + end, [WIDE], n=n) for end, n in [(QUESTION, 3), (QUESTION, 1), ("!", 1)]
    )
    outputs, spans = rig.run(first, again, reworded), first[0].spans
    assert rig.encodes == len(spans)
    assert cached(outputs[3]) >= spans[-1].stop
    assert outputs[2][0].logprobs[0].chosen[0] == pytest.approx(outputs[0][0].logprobs[0].chosen[0], abs=1e-3)
    assert cached(outputs[4]) > spans[-1].stop - 4

    nearly = WIDE.copy()
    nearly.paste("red", (30, 30, 33, 33))  # its first tiles are the same
    others = rig.requests(text + QUESTION, [OTHER]), rig.requests(text + QUESTION, [nearly])
    rig.encodes = 0
    same, other, near = rig.run(again, *others)
    assert rig.encodes == 2 * len(spans)
    assert cached(other) == cached(near) == spans[0].start // 4 * 4
    assert tokens_of(other) != tokens_of(same) == tokens_of(outputs[0])

    rig.run(rig.requests(text, [WIDE], salt="another tenant"))
    assert rig.encodes == 3 * len(spans)


def test_picture_that_fails_ends_only_its_request_and_leaves_nothing_in_the_cache(checkpoint):
    rig, reference = Rig(checkpoint("llava"), chunk=40), Reference(checkpoint("llava"))
    black, text = noise(1, 1).point(lambda _: 0), "<image> is followed by words that take a second step to prefill."
    rig.spoils = lambda pixels: rig.encodes <= 4 and not pixels.flatten(1).any(1).all()
    [good], [bad], [again] = (rig.requests(*p) for p in [("<image>?", [WIDE]), (text, [black]), (text, [black])])
    answered, failed, retried = rig.run([good, bad], [again])
    assert failed[-1].finish.reason == "error" and "could not be encoded" in failed[-1].finish.message
    assert error(reference, reference.inputs("<image>?", [WIDE]), good, answered) < TOLERANCE
    assert cached(retried) == 0 and error(reference, reference.inputs(text, [black]), again, retried) < TOLERANCE


def test_positions_survive_drafts_and_retraction(checkpoint):
    rig = Rig(checkpoint("qwen2.5-vl"), speculation="NGRAM", max_total_tokens=112)
    reference, prompts = Reference(checkpoint("qwen2.5-vl")), [("a <image> b", [WIDE]), ("<image>", [TALL])]
    requests = [rig.requests(*prompt, bias={"40": 9, "41": 9}, max_tokens=60)[0] for prompt in prompts]
    admissions, forward = [], rig.runner.forward
    rig.runner.forward = lambda plan: (admissions.extend(plan.admitted), forward(plan))
    outputs = rig.run(requests)
    assert len(admissions) > 2 and any(len(row.token_ids) > 1 for row in outputs[0])
    for prompt, request, rows in zip(prompts, requests, outputs):
        assert error(reference, reference.inputs(*prompt), request, rows) < TOLERANCE


@pytest.mark.gpu
def test_memory_kept_for_the_tower_covers_a_full_step_of_images(checkpoint):
    rig = Rig(checkpoint("qwen2.5-vl"), "bfloat16", chunk=1024, max_total_tokens=2048)
    kept = rig.runner.loaded.vision.working_bytes
    submit = rig.requests("<image> " * 30, [noise(61, 33, seed) for seed in range(30)], max_tokens=1)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    [rows] = rig.run(submit)
    assert rows[-1].finish.reason == "length" and 0 < torch.cuda.max_memory_allocated() - before < kept


def edit_config(folder, edit):
    keys = json.loads((folder / "config.json").read_text())
    edit(keys)
    (folder / "config.json").write_text(json.dumps(keys))


def as_qwen_published_it(folder):
    def flatten(keys):
        keys |= {name: value for name, value in keys.pop("text_config").items() if name != "model_type"}
        rope = keys.pop("rope_parameters")
        keys |= {"rope_theta": rope["rope_theta"], "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}

    edit_config(folder, flatten)


def as_llava_published_it(folder):
    tensors = load_file(folder / "model.safetensors")
    old = {
        name.replace(".vision_model.", ".").replace("vision_tower.", "vision_tower.vision_model."): tensor
        for name, tensor in tensors.items()
    }
    old["vision_tower.vision_model.embeddings.position_ids"] = torch.arange(17)[None]
    save_file(old, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("family", "respell"),
    [("qwen2.5-vl", as_qwen_published_it), ("llava", as_llava_published_it), ("qwen2.5-vl", None), ("llava", None)],
)
def test_every_way_of_saving_a_checkpoint_loads(family, respell, checkpoint, tmp_path):
    write_vision_checkpoint(tmp_path, family, original_format=respell is not None)
    if respell:
        respell(tmp_path)
    rig, reference = Rig(tmp_path), Reference(checkpoint(family))
    [request] = submit = rig.requests("a <image> b", [WIDE])
    assert error(reference, reference.inputs("a <image> b", [WIDE]), request, *rig.run(submit)) < TOLERANCE


def test_faults_in_the_tower_or_its_settings_stop_the_start_by_name(tmp_path):
    config = configure(write_vision_checkpoint(tmp_path, "idefics3"))
    with pytest.raises(StartupError, match="max_pixel"):
        ModelRunner(replace(config, media=MediaConfig(mm_process_config={"max_pixel": 3})))
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["model.connector.extra"] = tensors.pop("model.vision_model.post_layernorm.bias")
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match=r"Missing: vision_model.post_layernorm.bias. Unused: connector.extra"):
        ModelRunner(config)
    ModelRunner(replace(config, model=replace(config.model, load_format="dummy")))
