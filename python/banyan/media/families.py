"""The families that read images, by their names in config.json. The front end and the runner both use this table."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from banyan.hub.checkpoint import find_architecture
from banyan.media.canvas import Canvas
from banyan.media.gemma import Gemma3Squares, Gemma4Budget
from banyan.media.layouts import Layout, Patches, Tiles, Whole
from banyan.media.pixtral import PixtralRows
from banyan.media.qwen3 import DeepstackPatches, Qwen3Patches


@dataclass(frozen=True)
class VisionFamily:
    """`text` and `tower` say where a checkpoint keeps each part, in any of the ways that transformers has saved it."""

    layout: type[Layout]
    text_module: str  # the attribute of transformers' model that our decoder replaces
    text: str  # matches what stands for `model.` in the decoder's names
    tower: str  # matches the start of a name, with the tower's own start as its first group
    decoder: str | None = None  # the text model's architecture, if its type is none of transformers' causal models
    crosses: bool = False  # cross attention reads an item's vectors, which then replace no tokens
    optional: bool = False  # where its tower or its processor cannot be used, the text model is served alone


IDEFICS3 = VisionFamily(Tiles, "text_model", r"^model\.text_model\.", r"^model\.(vision_model\.|connector\.)")

LLAVA = VisionFamily(
    Whole,
    "language_model",
    r"^(language_model\.model|model\.language_model)\.",
    r"^(?:model\.)?(vision_tower\.|multi_modal_projector\.)(?:vision_model\.)?",
)

GEMMA3 = replace(LLAVA, layout=Gemma3Squares, optional=True)
GEMMA4 = replace(GEMMA3, layout=Gemma4Budget, tower=r"^(?:model\.)?(vision_tower\.|embed_vision\.)")
MISTRAL3 = replace(LLAVA, layout=PixtralRows, optional=True)

QWEN2_VL = VisionFamily(
    Patches, "language_model", r"^model\.language_model\.", r"^(?:model\.)?(visual\.)", "Qwen2ForCausalLM"
)

QWEN3_5 = replace(QWEN2_VL, layout=Qwen3Patches, decoder=None, optional=True)
QWEN3_VL = replace(QWEN3_5, layout=DeepstackPatches, decoder="Qwen3ForCausalLM")
QWEN3_VL_MOE = replace(QWEN3_VL, decoder="Qwen3VLMoeTextModel")

MLLAMA = VisionFamily(
    Canvas,
    "language_model",
    r"^(language_model\.model|model\.language_model)\.",
    r"^(?:model\.)?(vision_model\.|multi_modal_projector\.)",
    "MllamaForCausalLM",
    crosses=True,
)

VISION_FAMILIES: dict[str, VisionFamily] = {
    "Idefics3ForConditionalGeneration": IDEFICS3,
    "SmolVLMForConditionalGeneration": IDEFICS3,
    "LlavaForConditionalGeneration": LLAVA,
    "Qwen2VLForConditionalGeneration": QWEN2_VL,
    "Qwen2_5_VLForConditionalGeneration": QWEN2_VL,
    "Qwen3VLForConditionalGeneration": QWEN3_VL,
    "Qwen3VLMoeForConditionalGeneration": QWEN3_VL_MOE,
    "Qwen3_5ForConditionalGeneration": QWEN3_5,
    "Qwen3_5MoeForConditionalGeneration": QWEN3_5,
    "MllamaForConditionalGeneration": MLLAMA,
    "Gemma3ForConditionalGeneration": GEMMA3,
    "Gemma4ForConditionalGeneration": GEMMA4,
    "Mistral3ForConditionalGeneration": MISTRAL3,
}


def find_vision(keys: Mapping[str, Any]) -> VisionFamily | None:
    return find_architecture(keys, VISION_FAMILIES)
