import json

import pytest

from adapter_folders import write_adapter
from checkpoints import load_reference, write_checkpoint
from native_support import ADMIN_KEY, Native

KINDS = {
    "small": {"r": 4, "target_modules": ["q_proj", "v_proj"], "safe": False},
    "patterns": {"rank_pattern": {"k_proj": 20, r"1\.mlp\.down_proj": 3}, "alpha_pattern": {"o_proj": 5}},
    "wide": {"r": 40, "use_rslora": True, "lora_alpha": 6},
    "ends": {"r": 20, "target_modules": ["embed_tokens", "o_proj", "lm_head"]},
}


class Steered(Native):
    def order(self, path, expected=200, **body):
        status, text = self.admin(path, **body)
        assert status == expected, text
        return json.loads(text or "null")


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    """The adapters of KINDS lie in folders within it."""
    return write_checkpoint(tmp_path_factory.mktemp("base"), max_position_embeddings=32768)


@pytest.fixture(scope="package")
def oracles(model):
    adapted = {name: write_adapter(model / name, model, i, **kind) for i, (name, kind) in enumerate(KINDS.items())}
    return adapted | {"": load_reference(model).requires_grad_(False)}


@pytest.fixture(scope="package")
def retrained(tmp_path_factory):
    """Other weights for the same model."""
    return write_checkpoint(tmp_path_factory.mktemp("retrained"), seed=1, max_position_embeddings=32768)


@pytest.fixture(scope="package")
def server(model, oracles):
    flags = "--device", "cpu", "--max-total-tokens", 65536, "--page-size", 4, "--served-model-name", "base"
    lora = "--lora-modules", f"small={model}/small", json.dumps({"name": "wide", "path": f"{model}/wide"})
    with Steered(model, *flags, *lora, "--max-loras", 2, "--admin-api-key", ADMIN_KEY) as server:
        yield server
