"""What is particular to Qwen3-VL and Qwen 3.5: recurrent layers behind images, videos, and published layouts."""

import json
from dataclasses import replace

import pytest
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

from banyan.media.families import QWEN3_5
from banyan.media.settings import load_layout
from banyan.runner.model_runner import ModelRunner
from banyan.settings.config import MediaConfig
from runner.driving import configure, generate, tokens_of
from vision.test_vision_models import (  # noqa: F401
    HALF,
    TALL,
    TOLERANCE,
    TOLERANCES,
    WIDE,
    Reference,
    Rig,
    cached,
    checkpoint,
    error,
)
from vision_checkpoints import PUBLISHED_QWEN3_PROCESSOR, RECURRENT, noise, write_vision_checkpoint
from weights.writers import fp8_block, quantize_checkpoint

TEXT = "Look at <image> and then at <image>, which is the taller of the two."


def assert_answers_as(reference, rig, *prompt, **options):
    [request] = submit = rig.requests(*prompt, **options)
    [rows] = rig.run(submit)
    assert error(reference, reference.inputs(*prompt), request, rows) < TOLERANCE
    return request, rows


@pytest.mark.parametrize("dtype", ["float32", HALF])
@pytest.mark.parametrize("family", RECURRENT)
def test_recurrent_model_has_transformers_logits_and_resumes_behind_its_images(family, dtype, checkpoint):  # noqa: F811
    rig = Rig(checkpoint(family), dtype)
    reference = Reference(checkpoint(family))
    prompts = [(TEXT, [WIDE, TALL]), (TEXT + " And <image>?", [WIDE, TALL, noise(30, 30)])]
    submits = [rig.requests(*prompt, scored=index == 0) for index, prompt in enumerate(prompts)]
    outputs = rig.run(*submits)
    for prompt, [request], rows in zip(prompts, submits, outputs):
        assert error(reference, reference.inputs(*prompt), request, rows) < TOLERANCES[dtype]
    assert cached(outputs[1]) >= submits[0][0].spans[-1].stop and rig.encodes == 3


@pytest.mark.parametrize(
    ("family", "video"), [("qwen3.5", "<|vision_start|><video><|vision_end|>"), ("qwen3-vl", "<video>")]
)
def test_each_pair_of_frames_follows_its_time(family, video, checkpoint):  # noqa: F811
    rig = Rig(checkpoint(family))
    frames = [noise(40, 24, seed) for seed in range(5)]
    prompt = f"See {video} and <image> too.", [TALL], frames, 0.5
    request, _ = assert_answers_as(Reference(checkpoint(family)), rig, *prompt, scored=True)
    assert "<|vision_end|><8.0 seconds><|vision_start|><video>" in rig.tokenizer.backend.decode(
        request.token_ids, False
    )


def transpose_experts(folder):
    path = folder / "model.safetensors"
    tensors = {name: x.mT.contiguous() if ".experts." in name else x for name, x in load_file(path).items()}
    assert tensors["model.language_model.layers.0.mlp.experts.down_proj"].shape == (6, 32, 64)  # as published
    save_file(tensors, path)


def test_experts_load_as_published_with_their_inputs_first(checkpoint, tmp_path):  # noqa: F811
    transpose_experts(write_vision_checkpoint(tmp_path, "qwen3-vl-moe", original_format=False))
    assert_answers_as(Reference(checkpoint("qwen3-vl-moe")), Rig(tmp_path), "a <image> b", [WIDE])


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3.5", "qwen3.5-moe", "qwen3-vl-moe"])
def test_fp8_checkpoint_keeps_its_tower_unquantized(family, tmp_path):
    """Blocks of 16 have no kernel, so the weights are expanded, and no input is rounded."""
    plain = write_vision_checkpoint(tmp_path / "plain", family, original_format=False)
    quantized, expanded = quantize_checkpoint(plain, tmp_path, fp8_block(16, 16), ignore="visual")
    if family == "qwen3-vl-moe":
        transpose_experts(quantized)
    rig = Rig(quantized)
    assert not rig.runner.loaded.vision.tower.weights.quantized
    assert_answers_as(Reference(expanded), rig, TEXT, [WIDE, TALL], scored=True)


@pytest.mark.parametrize(("overrides", "tokens"), [(None, 8192), ({"max_pixels": 16777216}, 16384)])
def test_published_limit_on_pixels_is_halved_unless_the_operator_sets_one(overrides, tokens, tmp_path):
    keys = {"model_type": "qwen3_5", "text_config": {"max_position_embeddings": 262144}}
    (tmp_path / "config.json").write_text(json.dumps(keys))
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(PUBLISHED_QWEN3_PROCESSOR))
    layout = load_layout(QWEN3_5, replace(configure(tmp_path), media=MediaConfig(mm_process_config=overrides)))
    assert layout.largest[1] == pytest.approx(tokens, rel=0.02)
    [screenshot] = layout.image(noise(16, 9).resize((3840, 2160)))
    assert screenshot.grid == (68, 120)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(str(function))
        return function(*args, **(kwargs or {}))


def test_text_runs_the_same_operations_with_the_tower_as_without(checkpoint):  # noqa: F811
    rig = Rig(checkpoint("qwen3.5"))
    text_only = ModelRunner(replace(rig.config, media=MediaConfig(language_model_only=True)))
    requests = rig.requests("Only words.", max_tokens=3)
    generate(rig.config, requests, text_only)  # fills what is made at first use
    generate(rig.config, requests, rig.runner)
    runs = []
    for runner in rig.runner, text_only:
        with Operations() as operations:
            [rows] = generate(rig.config, requests, runner)
        runs.append((operations.names, tokens_of(rows)))
    assert runs[0] == runs[1] and runs[0][0]


def test_decoding_behind_an_image_stays_in_graphs(checkpoint):  # noqa: F811
    rig = Rig(checkpoint("qwen3.5"), chunk=40)
    graphs = rig.runner.forward_pass.graphs
    replays = []
    run = graphs.run
    graphs.run = lambda shape: (replays.append(shape.tokens), run(shape))
    assert_answers_as(Reference(checkpoint("qwen3.5")), rig, "a <image> b", [WIDE], max_tokens=6)
    assert replays == [1] * 5


def test_text_may_pass_the_rope_table_behind_a_slow_video(checkpoint):  # noqa: F811
    """The second pair of frames is 1,012 positions after the first, and the table has 1,024."""
    pytest.importorskip("transformers", "5.27")  # older ones put the text after a long video among its positions
    rig = Rig(checkpoint("qwen2.5-vl"))
    prompt = "<video> is slow", [], [noise(40, 24, seed) for seed in range(4)], 1 / 253
    request, _ = assert_answers_as(Reference(checkpoint("qwen2.5-vl")), rig, *prompt, max_tokens=12)
    last_position = len(request.token_ids) + request.extras.items[-1].placement.shift
    assert last_position < 1024 < last_position + 10
