"""Model families. Each says how its config.json becomes a decoder's spec, and how its weights are named."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from banyan.config import StartupError
from banyan.layers.attention import AttentionSpec
from banyan.layers.mlp import MlpSpec
from banyan.models.decoder import DecoderSpec, LayerSpec
from banyan.models.settings import ACTIVATIONS, LayerType, Settings, convert, read_rope

WeightMap = tuple[tuple[str, str | None], ...]
"""Patterns for whole checkpoint names, and the decoder's name for each. None marks a buffer that holds no weights."""

LLAMA_WEIGHTS: WeightMap = ((r".*\.rotary_emb\.(inv_freq|cos_cached|sin_cached)", None),)


@dataclass(frozen=True)
class Family:
    defaults: dict[str, Any] = field(default_factory=dict)  # for keys that config.json may leave out
    fixed: dict[str, Any] = field(default_factory=dict)  # for keys that the family's reference model ignores
    slides: Callable[[Settings, int], bool] = lambda settings, layer: True  # where layer_types is absent
    qkv_bias: bool = False  # whatever attention_bias says
    qk_norm: bool = False
    weight_map: WeightMap = LLAMA_WEIGHTS

    def spec(self, config: dict[str, Any]) -> DecoderSpec:
        settings = convert(self.defaults | config | self.fixed, Settings, "model settings")
        count = settings.num_hidden_layers
        types = settings.layer_types or [
            "sliding_attention" if self.slides(settings, i) else "full_attention" for i in range(count)
        ]
        layers = tuple(self._layer(settings, layer_type) for layer_type in types[:count])
        return DecoderSpec(
            vocab_size=settings.vocab_size,
            hidden_size=settings.hidden_size,
            context_length=max(layer.attention.rope.reach() for layer in layers),
            norm_eps=settings.rms_norm_eps,
            tied_head=settings.tie_word_embeddings,
            layers=layers,
        )

    def rename(self, name: str) -> str | None:
        for pattern, replacement in self.weight_map:
            if match := re.fullmatch(pattern, name):
                return replacement and match.expand(replacement)
        return name

    def _layer(self, settings: Settings, layer_type: LayerType) -> LayerSpec:
        heads = settings.num_attention_heads
        head_dim = settings.head_dim or settings.hidden_size // heads
        attention = AttentionSpec(
            heads=heads,
            kv_heads=settings.num_key_value_heads or heads,
            head_dim=head_dim,
            scale=head_dim**-0.5,
            rope=read_rope(settings, layer_type, head_dim),
            window=settings.sliding_window if layer_type == "sliding_attention" else None,
            qkv_bias=self.qkv_bias or settings.attention_bias,
            output_bias=settings.attention_bias,
            qk_norm=self.qk_norm,
        )
        mlp = MlpSpec(settings.intermediate_size, ACTIVATIONS[settings.hidden_act], settings.mlp_bias)
        return LayerSpec(attention, mlp)


def _later_layers_slide(settings: Settings, layer: int) -> bool:
    return settings.use_sliding_window and layer >= settings.max_window_layers


_NO_BIASES = {"attention_bias": False, "mlp_bias": False}
_QWEN_DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}

FAMILIES: dict[str, Family] = {
    "LlamaForCausalLM": Family(defaults={"max_position_embeddings": 2048}, fixed={"sliding_window": None}),
    "MistralForCausalLM": Family(
        defaults={"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}, fixed=_NO_BIASES
    ),
    "Qwen2ForCausalLM": Family(defaults=_QWEN_DEFAULTS, fixed=_NO_BIASES, slides=_later_layers_slide, qkv_bias=True),
    "Qwen3ForCausalLM": Family(
        defaults=_QWEN_DEFAULTS | {"head_dim": 128}, fixed={"mlp_bias": False}, slides=_later_layers_slide, qk_norm=True
    ),
}


def find_family(config: dict[str, Any]) -> Family:
    architectures = config.get("architectures")
    for name, family in FAMILIES.items():
        if isinstance(architectures, list) and name in architectures:
            return family
    raise StartupError(f"config.json has the architectures {architectures}. Supported: {', '.join(FAMILIES)}.")
