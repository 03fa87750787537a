"""Decoders that differ from Llama only in data: each layer is attention, MLA or Gated DeltaNet, then an MLP or MoE."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from msgspec import structs

from banyan.layers.block import BlockSpec, LayerSpec
from banyan.layers.mixers.attention import AttentionSpec
from banyan.layers.mixers.gated_delta_net import GatedDeltaNetSpec
from banyan.layers.mixers.interface import MixerSpec
from banyan.layers.mixers.mla import LatentSpec, MlaSpec
from banyan.layers.mixers.mlp import MlpSpec
from banyan.layers.mixers.moe import MoeSpec
from banyan.layers.rope import NoRope, YarnRope
from banyan.models.draft_layer import DraftLayerSpec, DraftLayout
from banyan.models.embedding import EmbeddingSpec
from banyan.models.families.family import Family, Keys
from banyan.models.families.settings import (
    ACTIVATIONS,
    CommonKeys,
    DeltaNetKeys,
    LayerType,
    MlaKeys,
    MoeKeys,
    OptionalKeys,
    convert,
    read_rope,
)
from banyan.models.spec import LmHeadSpec, TransformerSpec
from banyan.settings.config import StartupError
from banyan_kernel.experts import MX_BLOCK, Clamp, Routing


@dataclass(frozen=True)
class DecoderKeys:
    """config.json, checked. A model lacks the sections for the mixers that it does not have."""

    common: CommonKeys
    optional: OptionalKeys
    moe: MoeKeys | None
    mla: MlaKeys | None
    delta_net: DeltaNetKeys | None
    mxfp4: bool


@dataclass(frozen=True, kw_only=True)
class DecoderFamily(Family):
    """Beyond CommonKeys, a family heeds only the keys that it has a default for."""

    defaults: Keys = field(default_factory=dict)  # for keys that config.json may leave out
    fixed: Keys = field(default_factory=dict)  # for keys that the family's reference model ignores, or lacks
    spellings: dict[str, str] = field(default_factory=dict)  # the family's names for keys, and ours
    section: str | None = None  # of config.json, if the decoder's keys are not at its top
    slides: Callable[[OptionalKeys, int], bool] = lambda keys, layer: True  # where layer_types is absent
    draft_layout: DraftLayout | None = None  # if its checkpoints have an MTP layer
    # What its reference model does without a key for it:
    sinks: bool = False
    gated_attention: bool = False
    bidirectional_images: bool = False
    gated_mlp: bool = True
    layer_norms: bool = False
    sandwich_norms: bool = False  # each mixer has a norm after it too
    scaled_embedding: bool = False  # by the root of the hidden size
    learned_positions: bool = False
    takes_mxfp4: bool = False  # for its experts

    def spec(self, config: Keys) -> TransformerSpec:
        keys = self.read_keys(config)
        common = keys.common
        layers = range(common.num_hidden_layers)
        embedding = EmbeddingSpec(
            scale=common.hidden_size**0.5 if self.scaled_embedding else 1.0,
            learned_positions=range(common.max_position_embeddings if self.learned_positions else 0),
        )
        return TransformerSpec(
            vocab_size=common.vocab_size,
            hidden_size=common.hidden_size,
            context_length=min(self.attention(keys, index).rope.reach() for index in layers),
            norm_eps=common.rms_norm_eps,
            layers=tuple(self.layer(keys, index) for index in layers),
            embedding=embedding,
            head=LmHeadSpec(tied=common.tie_word_embeddings, logit_cap=keys.optional.final_logit_softcapping),
            layer_norms=self.layer_norms,
            draft_layer=self.draft_layer(keys),
        )

    def flatten(self, config: Keys) -> Keys:
        """The decoder's keys in our spellings, with the family's defaults."""
        if self.section:
            config = convert(config.get(self.section) or {}, Keys, self.section) | config
        keys = self.defaults | config
        respelled = {ours: keys[its] for its, ours in self.spellings.items() if its in keys}
        return keys | respelled | self.fixed

    def read_keys(self, config: Keys) -> DecoderKeys:
        keys = self.flatten(config)
        heeded = {name: keys[name] for name in self.defaults | self.fixed}
        has_delta_net = "linear_key_head_dim" in heeded
        return DecoderKeys(
            common=convert(keys, CommonKeys, "model settings"),
            optional=convert(heeded, OptionalKeys, "model settings"),
            moe=convert(heeded, MoeKeys, "expert settings") if heeded.get("num_experts") else None,
            mla=convert(heeded, MlaKeys, "attention settings") if "kv_lora_rank" in heeded else None,
            delta_net=convert(heeded, DeltaNetKeys, "linear attention settings") if has_delta_net else None,
            mxfp4=self._is_mxfp4(keys.get("quantization_config")),
        )

    def layer(self, keys: DecoderKeys, index: int) -> LayerSpec:
        if _is_delta_net(keys, index):
            first = BlockSpec("linear_attn", _delta_net(keys), "input_layernorm")
        else:
            first = BlockSpec("self_attn", self.attention(keys, index), "input_layernorm")
        feed_forward: MixerSpec = self.mlp(keys)
        if keys.moe and keys.moe.is_sparse(index):
            feed_forward = self.moe(keys)
        if not self.sandwich_norms:
            return first, BlockSpec("mlp", feed_forward, "post_attention_layernorm")
        return (
            replace(first, output_norm="post_attention_layernorm"),
            BlockSpec("mlp", feed_forward, "pre_feedforward_layernorm", output_norm="post_feedforward_layernorm"),
        )

    def draft_layer(self, keys: DecoderKeys) -> DraftLayerSpec | None:
        """It is built as a further layer of the model would be, but always with full attention."""
        count = keys.optional.num_nextn_predict_layers
        if not self.draft_layout or not count:
            return None
        index = keys.common.num_hidden_layers
        common = structs.replace(keys.common, layer_types=["full_attention"] * (index + 1))
        blocks = self.layer(replace(keys, common=common), index)
        return DraftLayerSpec(blocks, self.draft_layout, range(index, index + count))

    def layer_type(self, keys: DecoderKeys, index: int) -> LayerType:
        listed = keys.common.layer_types
        slides = listed[index] == "sliding_attention" if listed else self.slides(keys.optional, index)
        return "sliding_attention" if slides else "full_attention"

    def attention(self, keys: DecoderKeys, index: int) -> AttentionSpec:
        if keys.mla:
            return _mla(keys, keys.mla)
        common = keys.common
        optional = keys.optional
        heads = common.num_attention_heads
        head_dim = common.head_dim or common.hidden_size // heads
        layer_type = self.layer_type(keys, index)

        rope = read_rope(common, optional, layer_type, head_dim)
        if self.learned_positions or not optional.rotates(index):
            rope = NoRope(head_dim=head_dim, max_position_embeddings=rope.reach(), rope_theta=rope.rope_theta)
        scale = (optional.query_pre_attn_scalar or head_dim) ** -0.5 if optional.scale_attn_weights else 1.0
        if optional.scale_attn_by_inverse_layer_idx:
            scale /= index + 1
        window = common.sliding_window or 0
        has_window = layer_type == "sliding_attention" and 0 < window < rope.reach()
        return AttentionSpec(
            heads=heads,
            kv_heads=common.num_key_value_heads or heads,
            head_dim=head_dim,
            scale=scale,
            rope=rope,
            window=window if has_window else None,
            qkv_bias=optional.qkv_bias or common.attention_bias,
            output_bias=common.attention_bias,
            qk_norm=optional.use_qk_norm,
            cap=optional.attn_logit_softcapping,
            sinks=self.sinks,
            bidirectional_images=self.bidirectional_images,
            gated=self.gated_attention,
        )

    def mlp(self, keys: DecoderKeys) -> MlpSpec:
        common = keys.common
        width = common.intermediate_size or 4 * common.hidden_size
        return MlpSpec(width, ACTIVATIONS[common.hidden_act], common.mlp_bias, self.gated_mlp)

    def moe(self, keys: DecoderKeys) -> MoeSpec:
        moe = keys.moe
        assert moe is not None
        dense = self.mlp(keys)
        hidden = keys.common.hidden_size
        width = moe.moe_intermediate_size or dense.width
        if keys.mxfp4 and (width % MX_BLOCK or hidden % MX_BLOCK):
            raise StartupError(f"MXFP4 has blocks of {MX_BLOCK} weights, and the experts are {hidden} by {width}.")
        shared_width = moe.shared_expert_intermediate_size or moe.n_shared_experts * width
        groups, top_groups = moe.groups()
        routing = Routing(
            top_k=moe.num_experts_per_tok,
            scoring=moe.scoring_func,
            normalize=moe.norm_topk_prob,
            scale=moe.routed_scaling_factor,
            groups=groups,
            top_groups=top_groups,
            group_leaders=1 if moe.topk_method == "group_limited_greedy" else 2,
        )
        return MoeSpec(
            experts=moe.num_experts,
            expert=replace(dense, width=width),
            routing=routing,
            router_bias=dense.bias,
            score_correction_bias=moe.score_correction,
            shared=replace(dense, width=shared_width) if shared_width else None,
            shared_gate=moe.shared_expert_gate,
            clamp=Clamp(moe.swiglu_limit, moe.swiglu_alpha) if moe.swiglu_limit else None,
            mxfp4=keys.mxfp4,
        )

    def _is_mxfp4(self, quantization: object) -> bool:
        method = quantization.get("quant_method", quantization) if isinstance(quantization, dict) else quantization
        if method == "mxfp4" and not self.takes_mxfp4:
            raise StartupError("config.json has a quantization_config (mxfp4), which only gpt-oss's experts take.")
        return method == "mxfp4"


def _mla(keys: DecoderKeys, mla: MlaKeys) -> MlaSpec:
    common = keys.common
    rope = read_rope(common, keys.optional, "full_attention", mla.qk_rope_head_dim)
    head_dim = mla.qk_nope_head_dim + mla.qk_rope_head_dim
    mscale = rope.mscale_factor(rope.mscale_all_dim) if isinstance(rope, YarnRope) else 1.0
    return MlaSpec(
        heads=common.num_attention_heads,
        kv_heads=common.num_attention_heads,
        head_dim=head_dim,
        scale=head_dim**-0.5 * mscale**2,
        rope=rope,
        qkv_bias=common.attention_bias,
        output_bias=common.attention_bias,
        latent=LatentSpec(mla.kv_lora_rank, mla.q_lora_rank, mla.v_head_dim, bool(mla.rope_interleave)),
    )


def _is_delta_net(keys: DecoderKeys, index: int) -> bool:
    if keys.common.layer_types:
        return keys.common.layer_types[index] == "linear_attention"
    return keys.delta_net is not None and (index + 1) % keys.delta_net.full_attention_interval != 0


def _delta_net(keys: DecoderKeys) -> GatedDeltaNetSpec:
    own = keys.delta_net
    if own is None or ACTIVATIONS[keys.common.hidden_act] != "silu":
        raise StartupError("config.json has linear_attention layers, which need a family that has them, and SiLU.")
    heads = own.linear_num_key_heads, own.linear_num_value_heads
    head_dims = own.linear_key_head_dim, own.linear_value_head_dim
    return GatedDeltaNetSpec(*heads, *head_dims, own.linear_conv_kernel_dim, own.interleaved_projections)
