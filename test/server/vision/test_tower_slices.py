"""Other requests go on while a vision tower runs. With a stall of next to no time, each slice is one layer."""

import pytest

from banyan.protocol.messages import Abort, Submit
from banyan.scheduler import images
from runner.driving import generate
from vision.test_vision_models import TALL, TOLERANCE, WIDE, Reference, Rig, checkpoint, error  # noqa: F401
from vision_checkpoints import noise

ONE_LAYER = 1e-6  # milliseconds
PROMPT = "a <image> b", [WIDE]


def sliced_rig(folder, stall_ms=ONE_LAYER, **options):
    """Its `events` are the tower's layers and the rows of each step, in order."""
    rig = Rig(folder, stall_ms=stall_ms, **options)
    rig.events = []
    rig.layers = rig.runner.loaded.vision.tower.layers
    for layer in rig.layers:
        layer.register_forward_pre_hook(lambda *_: rig.events.append("layer"))
    forward = rig.runner.forward
    rig.runner.forward = lambda plan: (rig.events.append(len(plan.slots)), forward(plan))
    return rig


def steps_among_layers(events):
    first = events.index("layer")
    last = len(events) - events[::-1].index("layer")
    return [event for event in events[first:last] if event != "layer"]


@pytest.mark.parametrize("family", ["qwen3-vl", pytest.param("idefics3", marks=pytest.mark.slow)])
@pytest.mark.parametrize("stall_ms", [ONE_LAYER, -1])
def test_neighbour_gets_a_token_between_any_two_layers(family, stall_ms, checkpoint):  # noqa: F811
    rig = sliced_rig(checkpoint(family), stall_ms, chunk=100)
    reference = Reference(checkpoint(family))
    [neighbour] = rig.requests("Words.", max_tokens=12)
    [request] = rig.requests(*PROMPT)
    neighbour_rows, rows = rig.run([neighbour], [request], gap=[[]])
    assert rig.events.count("layer") == len(rig.layers)
    assert steps_among_layers(rig.events) == ([] if stall_ms < 0 else [1] * (len(rig.layers) - 1))
    assert error(reference, reference.inputs(*PROMPT), request, rows) < TOLERANCE
    assert error(reference, reference.inputs("Words."), neighbour, neighbour_rows) < TOLERANCE


def test_prompt_of_text_that_comes_later_passes_the_one_that_waits(checkpoint):  # noqa: F811
    rig = sliced_rig(checkpoint("qwen3-vl"))
    rig.run(rig.requests(*PROMPT), rig.requests("Words.", max_tokens=1), gap=[[]])
    assert steps_among_layers(rig.events) == [1]


def test_abort_stops_the_tower_and_the_image_is_encoded_anew(checkpoint):  # noqa: F811
    rig = sliced_rig(checkpoint("qwen3-vl"))
    [aborted] = rig.requests(*PROMPT)
    [again] = rig.requests(*PROMPT)
    turns = [[Submit([aborted])], [], [Abort([aborted.id])], [], [Submit([again])]]
    ended, rows = generate(rig.config, [aborted, again], rig.runner, turns)
    assert ended[-1].finish.reason == "abort" and rig.events.count("layer") == 1 + len(rig.layers)
    reference = Reference(checkpoint("qwen3-vl"))
    assert error(reference, reference.inputs(*PROMPT), again, rows) < TOLERANCE


def test_many_images_take_several_rounds_and_none_is_encoded_within_a_step(checkpoint, monkeypatch):  # noqa: F811
    monkeypatch.setattr(images, "ROUND_TOKENS", 20)
    rig = sliced_rig(checkpoint("qwen3-vl"), chunk=100)
    reference = Reference(checkpoint("qwen3-vl"))
    prompts = [("<image> " * 3, [noise(61, 33, 3 * seed + index) for index in range(3)]) for seed in range(3)]
    requests = [rig.requests(*prompt, max_tokens=2)[0] for prompt in prompts]
    forward = rig.runner.forward

    def forward_without_tower(plan):
        layers = rig.events.count("layer")
        forward(plan)
        assert rig.events.count("layer") == layers

    rig.runner.forward = forward_without_tower
    for prompt, request, rows in zip(prompts, requests, rig.run(requests)):
        assert error(reference, reference.inputs(*prompt), request, rows) < TOLERANCE
    assert rig.encodes == 9 and rig.events.count("layer") > len(rig.layers)


def test_image_whose_vectors_are_gone_is_encoded_within_its_step(checkpoint):  # noqa: F811
    rig = sliced_rig(checkpoint("qwen3-vl"), chunk=13)
    forward = rig.runner.forward
    rig.runner.forward = lambda plan: (rig.runner.loaded.vision._cache.clear(), forward(plan))
    prompts = [PROMPT, ("<image>!", [TALL])]
    submits = [rig.requests(*prompt) for prompt in prompts]
    reference = Reference(checkpoint("qwen3-vl"))
    for prompt, [request], rows in zip(prompts, submits, rig.run(*submits, gap=[])):
        assert error(reference, reference.inputs(*prompt), request, rows) < TOLERANCE
    assert rig.encodes > 2
