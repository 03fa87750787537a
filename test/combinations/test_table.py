"""The compatibility table's page, and its pairs that need no model."""

from pathlib import Path

import pytest

from banyan.settings import compatibility
from banyan.settings.config import Config, ModelConfig, SpeculationConfig, StartupError


def test_page_is_current():
    written = (Path(__file__).parents[2] / "docs/status.md").read_text()
    for table in compatibility.tables():
        assert f"\n\n{table}\n\n" in written, "copy the tables from: python -m banyan.settings.compatibility"
    assert "| `--pp-size` | `--speculative-algorithm` | The earlier stages" in written


@pytest.mark.parametrize(
    ("model", "speculation", "pair"),
    [
        ({}, ("NGRAM", None, 3, 2), "NGRAM with --speculative-eagle-topk"),
        ({}, ("NGRAM", None, 3, 1), None),
        ({}, ("NEXTN", "assistant"), None),
        ({}, ("NEXTN", "model"), None),
        ({"quantization": "fp8", "torchao_config": "int8wo"}, (), "--torchao-config with --quantization"),
        ({"load_format": "bitsandbytes", "torchao_config": "int8wo"}, (), "--torchao-config with --load-format"),
        ({"load_format": "bitsandbytes", "quantization": "fp8"}, (), "bitsandbytes with another --quantization"),
        ({"load_format": "bitsandbytes", "quantization": "bitsandbytes"}, (), None),
    ],
)
def test_flags_are_refused_only_where_they_conflict(model, speculation, pair):
    config = Config(ModelConfig("model", **model), speculation=SpeculationConfig(*speculation))
    if pair is None:
        compatibility.check(config)
        return
    with pytest.raises(StartupError, match=pair):
        compatibility.check(config)
