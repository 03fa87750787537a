"""Checkpoints of the families that see, served without their towers."""

import json
import weakref
from dataclasses import replace

import pytest
from safetensors.torch import load_file, save_file

from banyan.protocol.control import FromDisk
from banyan.runner.inputs.vision import VisionEncoder
from banyan.runner.model_runner import ModelRunner
from banyan.settings.config import MediaConfig, StartupError
from runner.driving import configure
from serving import Server
from vision.test_vision_models import Rig
from vision.test_vision_with_others import obey
from vision_checkpoints import data_url, noise, write_vision_checkpoint


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"language_model_only": True}, "--language-model-only"),
        ({"limit_mm_data_per_request": {"image": 0, "video": 0}}, "no image and no video"),
    ],
)
def test_flag_leaves_out_a_tower_that_would_stop_the_start(settings, reason, tmp_path):
    config = configure(write_vision_checkpoint(tmp_path, "llava"))
    (tmp_path / "preprocessor_config.json").unlink()
    with pytest.raises(StartupError, match="image processor"):
        ModelRunner(config)
    runner = ModelRunner(replace(config, media=MediaConfig(**settings)))
    assert runner.loaded.vision is None and reason in runner.capacity.why_text_only


def drop_tensors(folder, word):
    path = folder / "model.safetensors"
    save_file({name: x for name, x in load_file(path).items() if word not in name}, path)


def spoil_settings(folder):
    keys = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(keys | {"vision_config": {"depth": "two"}}))


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda folder: drop_tensors(folder, "visual"), "saved without its vision tower"),
        (lambda folder: drop_tensors(folder, "merger"), "Missing: visual.merger"),
        (lambda folder: (folder / "preprocessor_config.json").unlink(), "no preprocessor_config.json"),
        (lambda folder: (folder / "preprocessor_config.json").write_text("{"), "image processor"),
        (spoil_settings, "cannot read config.json"),
    ],
)
def test_newer_family_serves_text_where_it_cannot_read_images(damage, reason, tmp_path):
    damage(write_vision_checkpoint(tmp_path, "qwen3.5"))
    runner = ModelRunner(configure(tmp_path))
    assert runner.loaded.vision is None and reason in runner.capacity.why_text_only


def test_tower_that_fails_its_trial_is_given_up_and_freed(tmp_path, monkeypatch):
    towers = []

    def fail(vision):
        towers.append(weakref.ref(vision.tower))
        raise StartupError("The vision tower has no memory.")

    monkeypatch.setattr(VisionEncoder, "working_bytes", property(fail))
    runner = ModelRunner(configure(write_vision_checkpoint(tmp_path, "qwen3.5")))
    assert not runner.capacity.has_tower and "has no memory" in runner.capacity.why_text_only
    assert [tower() for tower in towers] == [None]


def test_mistake_in_a_flag_for_images_stops_the_start(tmp_path):
    config = configure(write_vision_checkpoint(tmp_path, "qwen3.5"))
    with pytest.raises(StartupError, match="max_pixel"):
        ModelRunner(replace(config, media=MediaConfig(mm_process_config={"max_pixel": 3})))


def test_update_with_the_text_model_alone_leaves_the_tower(tmp_path):
    rig = Rig(write_vision_checkpoint(tmp_path / "old", "qwen3.5"))
    new = write_vision_checkpoint(tmp_path / "new", "qwen3.5", seed=1)
    drop_tensors(new, "visual")
    obey(rig, FromDisk(str(new)))
    embedding = load_file(new / "model.safetensors")["model.language_model.embed_tokens.weight"]
    assert rig.runner.loaded.model.embedding.cpu().equal(embedding)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "dropped", "reason"),
    [
        ((), "visual", "saved without its vision tower"),
        (("--tp-size", 2, "--attn-dp-size", 2), "none", "--attn-dp-size"),
    ],
)
def test_server_logs_the_reason_and_refuses_only_images(flags, dropped, reason, tmp_path):
    drop_tensors(write_vision_checkpoint(tmp_path, "qwen3.5"), dropped)
    image = {"type": "image_url", "image_url": {"url": data_url(noise(9, 9))}}
    with Server(tmp_path, "--device", "cpu", "--max-total-tokens", 1024, *flags) as server:
        [line] = [line for line in server.log().splitlines() if "The model reads no images." in line]
        assert reason in line
        reply = server.post("/v1/chat/completions", messages=[{"role": "user", "content": "Hi"}], max_tokens=2)
        assert reply["usage"]["completion_tokens"] == 2
        status, refusal = server.request("/v1/chat/completions", {"messages": [{"role": "user", "content": [image]}]})
        assert status == 400 and "reads only text" in refusal["error"]["message"]
