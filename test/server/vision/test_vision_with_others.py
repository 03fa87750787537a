"""Models that see, together with the features that change their weights."""

import json

import pytest
import torch
from safetensors.torch import load_file, save

from banyan.protocol.control import FromDisk, FromTensors, ReadWeight, ReleaseMemory, ResumeMemory
from banyan.settings.config import LoraConfig, StartupError
from serving import wait_until
from vision.test_vision_models import TOLERANCE, WIDE, Rig, error
from vision_checkpoints import Reference, write_vision_checkpoint

PROMPT = "a <image> b", [WIDE]
MERGER = "visual.merger.mlp.2.bias"


def obey(rig, order):
    rig.runner.prepare(order)
    wait_until(rig.runner.is_prepared)
    rig.runner.check(order)
    return rig.runner.perform(order)


def assert_answers_as(reference, rig, **options):
    [request] = submit = rig.requests(*PROMPT, **options)
    assert error(reference, reference.inputs(*PROMPT), request, *rig.run(submit)) < TOLERANCE


def test_updates_and_release_reach_the_tower(tmp_path):
    old, new = (write_vision_checkpoint(tmp_path / str(seed), "qwen2.5-vl", seed=seed) for seed in (0, 1))
    rig, reference = Rig(old), Reference(new)
    rig.run(rig.requests(*PROMPT))
    obey(rig, FromDisk(str(new)))
    assert_answers_as(reference, rig)

    bias = reference.model.model.visual.merger.mlp[2].bias.copy_(load_file(old / "model.safetensors")[MERGER])
    obey(rig, FromTensors([save({MERGER: bias})]))
    assert json.loads(obey(rig, ReadWeight(MERGER, 3))) == bias[:3].tolist()
    obey(rig, ReleaseMemory(("weights",)))
    assert not any(tensor.untyped_storage().nbytes() for tensor in rig.runner.loaded.vision.tower.weights.tensors())
    obey(rig, ResumeMemory(("weights", "cuda_graph")))
    assert_answers_as(reference, rig)


def test_adapter_of_the_text_part_works_and_one_of_the_tower_is_refused(tmp_path):
    peft = pytest.importorskip("peft")
    folder = write_vision_checkpoint(tmp_path / "model", "qwen2.5-vl")
    for name, targets in ("tower", ["qkv"]), ("text", ["q_proj", "v_proj"]):
        torch.manual_seed(0)
        reference, settings = Reference(folder), peft.LoraConfig(r=8, target_modules=targets, init_lora_weights=False)
        peft.get_peft_model(reference.model, settings).requires_grad_(False).save_pretrained(tmp_path / name)
    with pytest.raises(StartupError, match="no adapter at model.visual"):
        Rig(folder, lora=LoraConfig(lora_paths=[f"a={tmp_path}/tower"]))
    assert_answers_as(reference, Rig(folder, lora=LoraConfig(lora_paths=[f"a={tmp_path}/text"])), adapter="a")
