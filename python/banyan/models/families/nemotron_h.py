"""Nemotron-H, which Nemotron 3 is too. A layer is one block: Mamba-2, attention without rope, an MLP or MoE."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import msgspec

from banyan.layers.block import BlockSpec, LayerSpec
from banyan.layers.mixers.interface import MixerSpec
from banyan.layers.mixers.mamba2 import Mamba2Spec
from banyan.layers.mixers.mlp import MlpSpec
from banyan.models.draft_layer import DraftLayerSpec, DraftLayout
from banyan.models.embedding import EMBEDDING
from banyan.models.families.decoder import DecoderFamily, DecoderKeys
from banyan.models.families.family import Keys
from banyan.models.families.settings import NO_BIASES, ConvKernel, Count, Natural, convert
from banyan.settings.config import StartupError
from banyan.weights.names import NameRule

# By the letters of hybrid_override_pattern, and by the older and newer names in layers_block_type.
BLOCK_TYPES = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}
BLOCK_TYPES |= {name: name for name in BLOCK_TYPES.values()}
BLOCK_TYPES |= {"linear_attention": "mamba", "full_attention": "attention"}
UNLIMITED_TIME_STEPS = None, [0, math.inf], [0, {"__float__": "Infinity"}]
MIXER_WEIGHTS = (
    NameRule(r"\.mixer\.([qkvo]_proj)\.", r".self_attn.\1."),
    NameRule(r"\.shared_experts\.", ".shared_expert."),
)


class _NemotronKeys(msgspec.Struct, frozen=True):
    layers_block_type: list[str] | None = None
    hybrid_override_pattern: str = ""
    mamba_num_heads: Count = 128
    mamba_head_dim: Count = 64
    n_groups: Count = 8
    ssm_state_size: Count = 128
    conv_kernel: ConvKernel = 4
    use_conv_bias: bool = True
    use_bias: bool = False
    mamba_hidden_act: Literal["silu"] = "silu"
    mlp_hidden_act: Literal["relu2"] = "relu2"
    time_step_limit: list[Any] | None = None
    moe_latent_size: Count | None = None
    num_nextn_predict_layers: Natural | None = None
    mtp_layers_block_type: list[str] | None = None
    mtp_hybrid_override_pattern: str | None = None

    def __post_init__(self) -> None:
        if unknown := set(self.layers_block_type or self.hybrid_override_pattern) - BLOCK_TYPES.keys():
            raise ValueError(f"it has layers of the type {min(unknown)!r}")
        if "attention" not in self.block_types:
            raise ValueError("neither layers_block_type nor hybrid_override_pattern names an attention layer")
        if self.mamba_num_heads % self.n_groups:
            raise ValueError(f"mamba_num_heads must be a multiple of n_groups ({self.n_groups})")
        if self.time_step_limit not in UNLIMITED_TIME_STEPS:
            raise ValueError("time_step_limit is set, and only unlimited time steps are supported")

    @property
    def block_types(self) -> list[str]:
        return [BLOCK_TYPES[name] for name in self.layers_block_type or self.hybrid_override_pattern]

    @property
    def draft_block_types(self) -> list[str]:
        names = self.mtp_layers_block_type or self.mtp_hybrid_override_pattern or "*E"
        return [BLOCK_TYPES.get(name, name) for name in names]


@dataclass(frozen=True)
class NemotronKeys(DecoderKeys):
    own: _NemotronKeys


@dataclass(frozen=True, kw_only=True)
class NemotronHFamily(DecoderFamily):
    def read_keys(self, config: Keys) -> NemotronKeys:
        own = convert(config, _NemotronKeys, "model settings")
        config = config | {"num_hidden_layers": len(own.block_types)}
        if "moe" not in own.block_types:
            config["n_routed_experts"] = None
        elif not config.get("n_routed_experts"):
            raise StartupError("config.json has moe layers, and no n_routed_experts.")
        return NemotronKeys(**vars(super().read_keys(config)), own=own)

    def layer(self, keys: DecoderKeys, index: int) -> LayerSpec:
        assert isinstance(keys, NemotronKeys)
        return (self._block(keys, keys.own.block_types[index], index),)

    def draft_layer(self, keys: DecoderKeys) -> DraftLayerSpec | None:
        """The checkpoint numbers its blocks as layers. One that keeps more than an attention's KV is not run."""
        assert isinstance(keys, NemotronKeys)
        first, *later = block_types = keys.own.draft_block_types
        feed_forwards = {"mlp", "moe"} if keys.moe else {"mlp"}
        if not keys.own.num_nextn_predict_layers or first != "attention" or not feed_forwards.issuperset(later):
            return None
        blocks = []
        for number, block_type in enumerate(block_types):
            block = self._block(keys, block_type, number)
            blocks.append(replace(block, name=f"{number}.{block.name}", input_norm=f"{number}.{block.input_norm}"))
        return DraftLayerSpec(tuple(blocks), _draft_layout(len(blocks)), indices=range(1))

    def mlp(self, keys: DecoderKeys) -> MlpSpec:
        return replace(super().mlp(keys), activation="relu2", gated=False)

    def _block(self, keys: NemotronKeys, block_type: str, index: int) -> BlockSpec:
        mixer: MixerSpec
        match block_type:
            case "attention":
                return BlockSpec("self_attn", self.attention(keys, index), "norm")
            case "mamba":
                mixer = _mamba(keys.own)
            case "moe":
                mixer = replace(self.moe(keys), latent_size=keys.own.moe_latent_size)
            case _:
                mixer = self.mlp(keys)
        return BlockSpec("mixer", mixer, "norm")


def _draft_layout(num_blocks: int) -> DraftLayout:
    own_numbers = "|".join(map(str, range(num_blocks)))
    further_draft_layers = NameRule(rf"^mtp\.layers\.(?!({own_numbers})\.)", None)
    return DraftLayout(
        prefix="mtp.",
        blocks="layers",
        embedding_norm="layers.0.enorm",
        state_norm="layers.0.hnorm",
        join="layers.0.eh_proj",
        final_norm=f"layers.{num_blocks - 1}.final_layernorm",
        weight_map=(further_draft_layers, *MIXER_WEIGHTS),
    )


def _mamba(own: _NemotronKeys) -> Mamba2Spec:
    return Mamba2Spec(
        groups=own.n_groups,
        heads_per_group=own.mamba_num_heads // own.n_groups,
        head_dim=own.mamba_head_dim,
        state_size=own.ssm_state_size,
        conv_kernel=own.conv_kernel,
        conv_bias=own.use_conv_bias,
        projection_bias=own.use_bias,
    )


NEMOTRON_H = NemotronHFamily(
    defaults={
        "max_position_embeddings": 4096,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "num_experts": None,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 7688,
        "shared_expert_intermediate_size": 7688,
        "routed_scaling_factor": 1.0,
        "norm_topk_prob": True,
        "n_group": 1,
        "topk_group": 1,
    },
    fixed=NO_BIASES
    | {
        "layer_types": None,
        "sliding_window": None,
        "no_rope_layer_interval": 1,
        "scoring_func": "sigmoid",
        "score_correction": True,
    },
    spellings={
        "layer_norm_epsilon": "rms_norm_eps",
        "n_routed_experts": "num_experts",
        "moe_shared_expert_intermediate_size": "shared_expert_intermediate_size",
    },
    weight_map=(
        NameRule(r"^mtp\.", None),
        NameRule(r"^backbone\.", "model."),
        NameRule(r"^model\.embeddings?\.", f"{EMBEDDING}."),
        NameRule(r"^model\.norm_f\.", "model.norm."),
        *MIXER_WEIGHTS,
    ),
)
