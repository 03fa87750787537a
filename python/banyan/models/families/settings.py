"""The keys of config.json that shape a decoder, checked, in the spellings of transformers 4 and 5."""

from typing import Annotated, Any, Literal, TypeVar

import msgspec

from banyan.layers.mixers.mlp import MlpActivation
from banyan.layers.rope import ROPE_TYPES, Positive, RopeSpec
from banyan.settings.config import StartupError
from banyan_kernel.fusion import Activation

T = TypeVar("T")
Count = Annotated[int, msgspec.Meta(gt=0, lt=1 << 31)]
Few = Annotated[int, msgspec.Meta(gt=0, le=1 << 14)]  # of things that are made one by one
Natural = Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)]
ConvKernel = Annotated[int, msgspec.Meta(gt=1, lt=1 << 31)]
LayerType = Literal["full_attention", "sliding_attention"]
ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}
UNGATED_ACTIVATIONS: dict[str, MlpActivation] = {**ACTIVATIONS, "gelu": "gelu", "relu": "relu"}

NO_BIASES = {"attention_bias": False, "mlp_bias": False}
LOCAL_EXPERTS = {"num_local_experts": "num_experts"}


class CommonKeys(msgspec.Struct, frozen=True):
    """The keys that every family has."""

    vocab_size: Count
    hidden_size: Count
    num_hidden_layers: Few
    num_attention_heads: Count
    max_position_embeddings: Count
    intermediate_size: Count | None = None  # four times the hidden size
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    hidden_act: str = "silu"
    rms_norm_eps: Annotated[float, msgspec.Meta(ge=0, lt=1)] = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    layer_types: list[LayerType | Literal["linear_attention"]] | None = None
    sliding_window: Annotated[int, msgspec.Meta(ge=0)] | None = None  # may be vast, to mean none
    rope_parameters: dict[str, Any] | None = None  # transformers 5; the next three are transformers 4
    rope_scaling: dict[str, Any] | None = None
    rope_theta: float = 10_000.0
    partial_rotary_factor: float | None = None

    def __post_init__(self) -> None:
        heads = self.num_attention_heads
        kv_heads = self.num_key_value_heads
        if kv_heads and heads % kv_heads:
            raise ValueError(f"num_attention_heads ({heads}) must be a multiple of num_key_value_heads ({kv_heads})")
        if self.layer_types and len(self.layer_types) < self.num_hidden_layers:
            raise ValueError(f"there are {len(self.layer_types)} layer_types for {self.num_hidden_layers} layers")
        if self.hidden_act not in ACTIVATIONS:
            raise ValueError(f"hidden_act is {self.hidden_act!r}, which is none of {', '.join(ACTIVATIONS)}")


class OptionalKeys(msgspec.Struct, frozen=True):
    """The keys that only some families have."""

    qkv_bias: bool = False  # whatever attention_bias says
    use_qk_norm: bool = False
    use_sliding_window: bool = False
    max_window_layers: int = 0
    sliding_window_pattern: Count = 2  # the last of each so many layers has no window
    num_nextn_predict_layers: Natural | None = None
    query_pre_attn_scalar: Positive | None = None  # stands for head_dim in the scores' scale
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    attn_logit_softcapping: Positive | None = None
    final_logit_softcapping: Positive | None = None
    use_bidirectional_attention: bool | None = None
    rope_local_base_freq: float | None = None  # gives the windowed layers a theta of their own, and no scaling
    original_max_position_embeddings: Count | None = None
    no_rope_layers: list[int] | None = None  # despite its name, 1 for a layer that has rope
    no_rope_layer_interval: Natural = 0

    def __post_init__(self) -> None:
        if self.use_bidirectional_attention:
            raise ValueError("use_bidirectional_attention is set, and only causal attention is supported")

    def rotates(self, layer: int) -> bool:
        if self.no_rope_layers is not None:
            return self.no_rope_layers[layer : layer + 1] != [0]
        return not self.no_rope_layer_interval or (layer + 1) % self.no_rope_layer_interval != 0


class MlaKeys(msgspec.Struct, frozen=True):
    """The keys of MLA."""

    kv_lora_rank: Count
    q_lora_rank: Count | None
    qk_nope_head_dim: Count
    qk_rope_head_dim: Count
    v_head_dim: Count
    rope_interleave: bool | None = True


class DeltaNetKeys(msgspec.Struct, frozen=True):
    """The keys of Gated DeltaNet layers."""

    linear_num_key_heads: Count
    linear_num_value_heads: Count
    linear_key_head_dim: Count
    linear_value_head_dim: Count
    linear_conv_kernel_dim: ConvKernel
    full_attention_interval: Count  # where layer_types is absent, the last of each so many layers has attention
    interleaved_projections: bool = False

    def __post_init__(self) -> None:
        keys = self.linear_num_key_heads
        values = self.linear_num_value_heads
        if values % keys:
            raise ValueError(f"linear_num_value_heads ({values}) must be a multiple of linear_num_key_heads ({keys})")


class MoeKeys(msgspec.Struct, frozen=True):
    """The keys of a mixture of experts."""

    num_experts: Few
    num_experts_per_tok: Count
    moe_intermediate_size: Count | None = None
    scoring_func: Literal["softmax", "sigmoid"] = "softmax"
    score_correction: bool = False
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 1.0
    n_group: Count | None = None
    topk_group: Count | None = None
    topk_method: Literal["greedy", "group_limited_greedy", "noaux_tc"] = "noaux_tc"
    n_shared_experts: Natural = 0
    shared_expert_intermediate_size: Natural = 0
    shared_expert_gate: bool = False
    first_k_dense_replace: Natural = 0
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None  # takes the place of the last three
    swiglu_limit: Positive | None = None
    swiglu_alpha: float = 1.0

    def __post_init__(self) -> None:
        groups, kept = self.groups()
        group, rest = divmod(self.num_experts, groups)
        if rest or kept > groups or (groups > 1 and group < 2):
            raise ValueError(
                f"{self.num_experts} experts do not make n_group ({groups}) equal groups of two or more, "
                f"to keep topk_group ({kept}) of"
            )
        if self.num_experts_per_tok > group * kept:
            raise ValueError(
                f"num_experts_per_tok is {self.num_experts_per_tok}, and a token has {group * kept} experts "
                "to choose from"
            )

    def groups(self) -> tuple[int, int]:
        """How many there are, and how many are open to a token."""
        return (1, 1) if self.topk_method == "greedy" else (self.n_group or 1, self.topk_group or 1)

    def is_sparse(self, layer: int) -> bool:
        if self.mlp_layer_types and layer < len(self.mlp_layer_types):
            return self.mlp_layer_types[layer] == "sparse"
        dense = layer < self.first_k_dense_replace or layer in (self.mlp_only_layers or [])
        return not dense and (layer + 1) % self.decoder_sparse_step == 0


def convert(keys: object, kind: type[T], what: str) -> T:
    try:
        return msgspec.convert(keys, kind, strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(f"The {what} in config.json cannot be used: {error}.") from error


def read_rope(common: CommonKeys, optional: OptionalKeys, layer_type: LayerType, head_dim: int) -> RopeSpec:
    local_theta = optional.rope_local_base_freq if layer_type == "sliding_attention" else None
    keys: dict[str, Any] = {
        "rope_type": "default",
        "rope_theta": local_theta or common.rope_theta,
        "partial_rotary_factor": common.partial_rotary_factor,
        "original_max_position_embeddings": common.max_position_embeddings,
    }
    # rope_scaling comes last, since operators lay it over configs of either spelling to stretch the context.
    for given in filter(None, (common.rope_parameters, common.rope_scaling)):
        flat = convert(given.get(layer_type) or ({} if local_theta else given), dict[str, Any], "rope settings")
        spelled = {"rope_type": flat.get("type")} | flat
        keys |= {key: value for key, value in spelled.items() if value is not None}
    if optional.original_max_position_embeddings:
        keys["original_max_position_embeddings"] = optional.original_max_position_embeddings
    early_longrope = keys["rope_type"] in ("su", "yarn") and "long_factor" in keys
    rope_type = "longrope" if early_longrope else str(keys["rope_type"])
    if rope_type not in ROPE_TYPES:
        raise StartupError(f"The rope type {rope_type!r} is not supported. These are: {', '.join(ROPE_TYPES)}.")
    share = convert(keys["partial_rotary_factor"] or 1, float, "partial_rotary_factor")
    rotary = int(head_dim * share) if 0 < share <= 1 else 0
    if not rotary or rotary % 2 or head_dim % 2:
        raise StartupError(f"partial_rotary_factor is {share}, which turns no whole pairs in a head of {head_dim}.")
    if rope_type == "proportional":  # its table spans the whole head
        rotary = head_dim
        keys["partial_rotary_factor"] = share
    keys |= {"head_dim": rotary, "max_position_embeddings": common.max_position_embeddings}
    return convert(keys, ROPE_TYPES[rope_type], f"{rope_type} rope settings")
