"""Checkpoints of the families that see, served without their towers."""

from dataclasses import replace

import pytest

from banyan.runner.model_runner import ModelRunner
from banyan.settings.config import MediaConfig, StartupError
from runner.driving import configure
from vision_checkpoints import write_vision_checkpoint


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
