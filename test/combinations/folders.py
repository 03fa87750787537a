"""The checkpoints that draws need, with their heads and adapters. Each is written once."""

import json
import shutil
from dataclasses import replace

import torch
from safetensors.torch import load_file, save_file

from checkpoints import write_checkpoint
from gemma_mistral_checkpoints import write_with_tower
from models.test_text_parts import TEXT_PARTS, write_text_part
from models.variants import VARIANTS
from paired_checkpoints import write_paired
from runner.assistants import CLUSTERED, write_assistant
from runner.draft_layers import write_model, write_seeing_model
from runner.heads import LAYOUTS, write_head
from vision.test_mllama import write_mllama
from vision_checkpoints import write_vision_checkpoint
from weights.writers import gptq, quantize_checkpoint, unstack_experts

TOWERS = "visual|vision|projector"
HEADS = {
    "eagle": replace(LAYOUTS["eagle, no bias"], draft_vocab=None),
    "eagle3": LAYOUTS["eagle3, own layers"],
}
ADAPTED = "q_proj", "v_proj", "o_proj", "down_proj", "up_proj", "kv_a_proj_with_mqa", "out_proj", "c_fc", "lm_head"
RANKS = {"a": 4, "b": 8, "c": 20}


class Folders:
    def __init__(self, root):
        self._root, self._written = root, {}

    def get(self, draw, retrained=False):
        if (key := (draw.model, draw.weights == "4-bit", retrained)) not in self._written:
            source = self.get(draw._replace(weights=""), retrained) if key[1] else retrained and self.get(draw)
            folder = self._root / str(len(self._written))
            if key[1]:
                folder, _ = quantize_checkpoint(source, folder, gptq(32), f"{TOWERS}|experts.[a-z]")
            elif retrained:
                _retrain(source, folder)
            else:
                _write(folder, draw.model)
            self._written[key] = folder
        return self._written[key]


def _write(folder, kind):
    if kind.variant == "qwen3.5-moe, with its tower":
        write_seeing_model(folder, "qwen3.5-moe")
        unstack_experts(folder / "model.safetensors")
    elif kind.draft_layer:
        write_model(folder, kind.variant)
        unstack_experts(folder / "model.safetensors")
    elif kind.variant in VARIANTS:
        family, settings = VARIANTS[kind.variant]
        write_checkpoint(folder, family, **settings)
    elif kind.variant in TEXT_PARTS:
        write_text_part(folder, kind.variant)
    else:
        {
            "qwen2.5-vl": lambda: write_vision_checkpoint(folder, kind.variant),
            "gemma 3, with its tower": lambda: write_with_tower(folder, "gemma 3"),
            "mistral 3, with its tower": lambda: write_with_tower(folder, "mistral 3"),
            "qwen3-vl": lambda: write_vision_checkpoint(folder, kind.variant),
            "mllama": lambda: write_mllama(folder),
            "bart": lambda: write_paired(folder, kind.variant),
        }[kind.variant]()
    if kind.assistant:
        write_assistant(folder / "assistant", VARIANTS[kind.variant][1], **{} if kind.experts else CLUSTERED)
    keys = json.loads((folder / "config.json").read_text())
    for name, layout in HEADS.items():
        if layout.third:
            taps = {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1]}}
            layout = replace(layout, options=taps, taps=(1, 2))
        write_head(folder / name, layout, 64, keys.get("text_config", keys)["vocab_size"])
    tensors = load_file(folder / "model.safetensors")
    for name, rank in RANKS.items():
        _write_adapter(
            folder / name, tensors, rank, len(keys.get("layer_types") or []) or keys.get("num_hidden_layers")
        )


def _write_adapter(folder, tensors, rank, layers):
    """In PEFT's layout, which test/server/lora checks against the library itself. It takes seconds to import."""
    generator, factors = torch.Generator().manual_seed(rank), {}
    for name, weight in sorted(tensors.items()):
        module = name.removesuffix(".weight")
        elsewhere = any(word in name for word in (*TOWERS.split("|"), ".experts.", "mtp.", f"layers.{layers}."))
        if module.endswith(ADAPTED) and not elsewhere:
            outputs, inputs = weight.shape[::-1] if module.endswith("c_fc") else weight.shape
            for factor, shape in ("A", (rank, inputs)), ("B", (outputs, rank)):
                noise = torch.randn(shape, generator=generator)
                factors[f"base_model.model.{module}.lora_{factor}.weight"] = 0.7 * noise * shape[1] ** -0.5
    folder.mkdir()
    save_file(factors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))


def _retrain(source, folder):
    """Every tensor changes, so one that an update misses shows."""
    shutil.copytree(source, folder)
    generator, tensors = torch.Generator().manual_seed(1), load_file(source / "model.safetensors")
    tensors = {name: x * (0.5 + torch.rand(x.shape, generator=generator)) for name, x in sorted(tensors.items())}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
