"""The images of Gemma 3, Gemma 4 and Mistral 3, under the real reader, scheduler and runner."""

import functools
import shutil
from dataclasses import replace

import pytest

from banyan.runner.model_runner import ModelRunner
from banyan.settings.config import CacheConfig, MediaConfig, StartupError
from banyan_kernel.attention.backends import PortableAttention
from banyan_kernel.attention.bidirectional import LEAD
from gemma_mistral_checkpoints import MODELS, Reference, write_with_tower
from runner.driving import configure
from vision.test_vision_models import HALF, QUESTION, TALL, TOLERANCE, TOLERANCES, WIDE, Rig, cached, edit_config, error
from vision_checkpoints import IMAGE_ID, noise
from weights.writers import fp8_tensor, gptq, quantize_checkpoint

QUICK = "gemma 3", "gemma 4, experts", "gemma 4, small", "mistral 3"
ALL = [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in MODELS]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return functools.cache(lambda name: write_with_tower(tmp_path_factory.mktemp("vision"), name))


def submit_for(rig, reference, prompt, **options):
    text, *media = prompt
    return rig.requests(reference.spelled(text), *media, **options)


def with_every_expert_chosen(folder, tmp_path):
    """Rounding swaps experts that nearly tie, and one swap moves a tiny model's logprobs by more than 1."""

    def choose_all(keys):
        keys["text_config"]["top_k_experts"] = keys["text_config"]["num_experts"]

    copied = shutil.copytree(folder, tmp_path / "model")
    edit_config(copied, choose_all)
    return copied


@pytest.mark.parametrize("dtype", ["float32", HALF])
@pytest.mark.parametrize("name", ALL)
def test_logits_are_transformers_chunked_cached_and_beside_other_requests(name, dtype, checkpoint, tmp_path):
    folder = checkpoint(name)
    if dtype == "float16" and "experts" in name:
        folder = with_every_expert_chosen(folder, tmp_path)
    rig, reference = Rig(folder, dtype, chunk=13), Reference(folder)
    text = "Look at <image> and then at\n<image>\nwhich"
    prompts = [
        (text + " is tall.", [WIDE, TALL]),
        ("Only words.", []),
        (text + " differs from the first in its size.", [WIDE, TALL]),
        ("Look at <image>?", [WIDE]),
        ("<image><image>", [noise(1, 1), noise(3, 30)]),
    ]
    submits = [submit_for(rig, reference, prompt, scored=index == 0) for index, prompt in enumerate(prompts)]
    outputs = rig.run(*submits, gap=[[]] * 5)
    for prompt, [request], rows in zip(prompts, submits, outputs):
        assert error(reference, reference.inputs(*prompt), request, rows) < TOLERANCES[dtype]
    assert cached(outputs[2]) >= submits[2][0].spans[-1].stop


def assert_answers_as(reference, rig, *prompts, **options):
    """One prompt after the other. Returns their requests and their outputs."""
    submits = [submit_for(rig, reference, prompt, **options) for prompt in prompts]
    outputs = rig.run(*submits)
    for prompt, [request], rows in zip(prompts, submits, outputs):
        assert error(reference, reference.inputs(*prompt), request, rows) < TOLERANCE
    return [request for [request] in submits], outputs


def recorded_steps(rig):
    steps, run = [], rig.runner.forward_pass.run
    rig.runner.forward_pass.run = lambda step: (steps.append(step), run(step))[1]
    return steps


@pytest.mark.parametrize(("name", "resumes_within"), [("gemma 3", False), ("mistral 3", True)])
def test_hit_ends_within_an_image_only_if_the_image_is_causal(name, resumes_within, checkpoint):
    """The texts part in the page in which the image ends."""
    rig, reference = Rig(checkpoint(name), page_size=16), Reference(checkpoint(name))
    text = "These words fill a page.<image>"
    (first, _), outputs = assert_answers_as(reference, rig, (text + QUESTION * 2, [WIDE]), (text + "No!", [WIDE]))
    [span] = first.spans
    assert 16 <= span.start < 32 < span.stop < 45
    assert cached(outputs[1]) == (32 if resumes_within else 16)
    assert rig.encodes == 1


def test_image_longer_than_a_step_is_computed_whole_while_others_decode_in_graphs(checkpoint):
    rig, reference = Rig(checkpoint("gemma 4, experts"), chunk=12), Reference(checkpoint("gemma 4, experts"))
    steps = recorded_steps(rig)
    talker = rig.requests("Hello", max_tokens=20)
    [request] = submit = submit_for(rig, reference, ("a <image> b", [WIDE]))
    _, rows = rig.run(talker, submit, gap=[[]])
    assert error(reference, reference.inputs("a <image> b", [WIDE]), request, rows) < TOLERANCE
    [step] = [step for step in steps if step.plan.multimodal]
    [span] = request.spans
    assert sorted(step.plan.counts) == [1, span.stop - span.start]
    assert all(other.rows.tokens <= 12 and other.graph_tokens for other in steps if other is not step)


def test_warm_up_launches_the_second_pass_and_text_does_not(checkpoint, monkeypatch):
    rig, windows, run = Rig(checkpoint("gemma 3")), [], PortableAttention.run
    monkeypatch.setattr(PortableAttention, "run", lambda *a, **k: (windows.append(a[5]), run(*a, **k))[1])
    forward = rig.runner.forward_pass
    forward.warm_up(forward.shapes([4])[0])
    assert windows == [7, 7 + LEAD, 7, 7 + LEAD, None, None]
    windows.clear()
    rig.run(rig.requests("Only words, and more than any graph holds.", max_tokens=1))
    assert windows and windows == [7, 7, None] * (len(windows) // 3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma 3", "mistral 3"])
def test_images_survive_drafts_and_retraction(name, checkpoint):
    rig = Rig(checkpoint(name), speculation="NGRAM", max_total_tokens=120)
    reference, prompts = Reference(checkpoint(name)), [("a <image> b", [WIDE]), ("<image>", [TALL])]
    requests = [submit_for(rig, reference, each, bias={"40": 9, "41": 9}, max_tokens=60)[0] for each in prompts]
    steps = recorded_steps(rig)
    outputs = rig.run(requests)
    assert sum(len(step.plan.admitted) for step in steps) > 2
    assert any(len(row.token_ids) > 1 for row in outputs[0])
    for prompt, request, rows in zip(prompts, requests, outputs):
        assert error(reference, reference.inputs(*prompt), request, rows) < TOLERANCE


def test_gemma_4_reads_video_and_takes_its_budget_from_the_flag(checkpoint):
    folder, budget = checkpoint("gemma 4, experts"), {"max_soft_tokens": 140}
    rig = Rig(folder, sections={"media": MediaConfig(mm_process_config=budget)})
    prompt = "See <video> and <image> too.", [TALL], [noise(40, 24, seed) for seed in range(2)], 1 / 61
    [request], _ = assert_answers_as(Reference(folder, **budget), rig, prompt)
    assert [span.stop - span.start for span in request.spans] == [6 * 10, 6 * 10, 17 * 7]
    with pytest.raises(StartupError, match="max_soft_tokens` must be one of"):
        ModelRunner(replace(configure(folder), media=MediaConfig(mm_process_config={"max_soft_tokens": 100})))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma 3", "mistral 3"])
def test_video_for_a_model_of_stills_is_its_frames(name, checkpoint):
    rig, reference = Rig(checkpoint(name)), Reference(checkpoint(name))
    frames = [WIDE, noise(61, 33, 2)]
    [request] = submit = rig.requests(reference.spelled("See <image>."), frames=frames)
    assert error(reference, reference.inputs("See <image><image>.", frames), request, *rig.run(submit)) < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma 3", "gemma 4, dense"])
def test_windows_that_keep_their_pages_give_the_same_answer(name, checkpoint):
    rig = Rig(checkpoint(name), sections={"cache": CacheConfig(disable_hybrid_swa_memory=True)})
    assert_answers_as(Reference(checkpoint(name)), rig, ("Some words, and then <image> b", [WIDE]))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma 3", "gemma 4, dense", "mistral 3"])
def test_text_weights_may_be_quantized_beside_a_plain_tower(name, checkpoint, tmp_path):
    four_bit, expanded = quantize_checkpoint(checkpoint(name), tmp_path / "gptq", gptq(32), "vision|projector")
    rig = Rig(four_bit)
    assert_answers_as(Reference(expanded), rig, ("a <image> b", [WIDE]))

    # FP8 rounds the activations too, which transformers does not do on a CPU. So only the towers are compared.
    fp8, _ = quantize_checkpoint(checkpoint(name), tmp_path / "fp8", fp8_tensor(static=True), "vision|projector")
    ours, checked = (runner.loaded.vision.tower.weights.tensors() for runner in (Rig(fp8).runner, rig.runner))
    assert all(first.equal(second) for first, second in zip(ours, checked, strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma 3", "gemma 4, small", "mistral 3"])
def test_checkpoint_loads_as_transformers_5_names_it(name, checkpoint, tmp_path):
    rig = Rig(write_with_tower(tmp_path, name, original_format=False))
    assert_answers_as(Reference(checkpoint(name)), rig, ("a <image> b", [WIDE]))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma 3", "gemma 4, experts", "gemma 4, small", "mistral 3"])
def test_tower_in_bfloat16_is_near_transformers_in_float32(name, checkpoint):
    rig, reference = Rig(checkpoint(name), "bfloat16"), Reference(checkpoint(name))
    [request] = submit_for(rig, reference, ("<image>", [WIDE]))
    [(_, ours)] = rig.runner.loaded.vision.vectors(request.extras.items)
    inputs = reference.inputs("<image>", [WIDE])
    pixels = {key: inputs[key] for key in inputs.keys() & {"pixel_values", "image_sizes", "image_position_ids"}}
    [expected] = reference.model.model.get_image_features(**pixels, return_dict=True).pooler_output
    assert (ours.float().cpu() - expected).norm() < 0.05 * expected.norm()


@pytest.mark.slow
def test_sliver_keeps_a_row_of_mistrals_tokens(checkpoint):
    """transformers' own processor scales it to no height, and fails."""
    [request] = Rig(checkpoint("mistral 3")).requests("[IMG]", [noise(200, 1)])
    assert request.token_ids == [IMAGE_ID] * 5 + [IMAGE_ID + 2]
