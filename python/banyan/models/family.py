"""A family: how its config.json becomes a decoder's spec, and how its weights are named."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from banyan.layers.mixers.attention import AttentionSpec
from banyan.layers.mixers.gated_delta_net import GatedDeltaNetSpec
from banyan.layers.mixers.mla import LatentSpec, MlaSpec
from banyan.layers.mixers.mlp import MlpSpec
from banyan.layers.mixers.moe import MoeSpec
from banyan.layers.rope import NoRope, YarnRope
from banyan.models.settings import ACTIVATIONS, Latent, Mixture, Recurrent, Settings, Traits, convert, read_rope
from banyan.models.transformer import DecoderSpec, LayerSpec
from banyan.settings.config import StartupError
from banyan.weights.names import LLAMA_WEIGHTS, WeightMap
from banyan_kernel.experts import MX_BLOCK, Clamp, Routing

Keys = dict[str, Any]


@dataclass(frozen=True)
class Family:
    """Of the keys of `Traits`, `Latent`, `Recurrent` and `Mixture`, a family heeds those that it has a default for."""

    defaults: Keys = field(default_factory=dict)  # for keys that config.json may leave out
    fixed: Keys = field(default_factory=dict)  # for keys that the family's reference model ignores, or lacks
    spellings: dict[str, str] = field(default_factory=dict)  # the family's names for keys, and ours
    section: str | None = None  # of config.json, if the decoder's keys are not at its top
    slides: Callable[[Traits, int], bool] = lambda traits, layer: True  # where layer_types is absent
    weight_map: WeightMap = LLAMA_WEIGHTS
    # What its reference model does without a key for it:
    sinks: bool = False
    gated_attention: bool = False
    gated_mlp: bool = True
    layer_norms: bool = False
    output_norms: bool = False
    scaled_embedding: bool = False  # by the root of the hidden size
    learned_positions: bool = False
    takes_mxfp4: bool = False  # for its experts

    def spec(self, config: Keys) -> DecoderSpec:
        if self.section:
            config = convert(config.get(self.section) or {}, Keys, self.section) | config
        keys = self.defaults | config
        keys |= {ours: keys[its] for its, ours in self.spellings.items() if its in keys}
        own = {key: keys[key] for key in self.defaults} | self.fixed
        settings = convert(keys | self.fixed, Settings, "model settings")
        traits = convert(own, Traits, "model settings")
        mixture = convert(own, Mixture, "expert settings") if own.get("num_experts") else None
        latent = convert(own, Latent, "attention settings") if "kv_lora_rank" in own else None
        recurrent = convert(own, Recurrent, "linear attention settings") if "linear_key_head_dim" in own else None
        width = settings.intermediate_size or 4 * settings.hidden_size
        dense = MlpSpec(width, ACTIVATIONS[settings.hidden_act], settings.mlp_bias, self.gated_mlp)
        mxfp4 = self._is_mxfp4(config.get("quantization_config"))
        sparse = _sparse(dense, mixture, settings.hidden_size, mxfp4) if mixture else dense
        layers = tuple(
            LayerSpec(
                _latent(settings, traits, latent) if latent else self._attention(settings, traits, i),
                sparse if mixture and mixture.is_sparse(i) else dense,
                _delta(settings, recurrent, i),
            )
            for i in range(settings.num_hidden_layers)
        )
        return DecoderSpec(
            vocab_size=settings.vocab_size,
            hidden_size=settings.hidden_size,
            context_length=min(layer.attention.rope.reach() for layer in layers),
            norm_eps=settings.rms_norm_eps,
            tied_head=settings.tie_word_embeddings,
            layers=layers,
            draft_layers=traits.num_nextn_predict_layers,
            layer_norms=self.layer_norms,
            output_norms=self.output_norms,
            embedding_scale=settings.hidden_size**0.5 if self.scaled_embedding else 1.0,
            learned_positions=settings.max_position_embeddings if self.learned_positions else 0,
            logit_cap=traits.final_logit_softcapping,
        )

    def _is_mxfp4(self, quantization: object) -> bool:
        method = quantization.get("quant_method", quantization) if isinstance(quantization, dict) else quantization
        if method == "mxfp4" and not self.takes_mxfp4:
            raise StartupError("config.json has a quantization_config (mxfp4), which only gpt-oss's experts take.")
        return method == "mxfp4"

    def _attention(self, settings: Settings, traits: Traits, index: int) -> AttentionSpec:
        heads, types = settings.num_attention_heads, settings.layer_types
        head_dim = settings.head_dim or settings.hidden_size // heads
        slides = types[index] == "sliding_attention" if types else self.slides(traits, index)
        rope = read_rope(settings, traits, "sliding_attention" if slides else "full_attention", head_dim)
        if self.learned_positions or not traits.rotates(index):
            rope = NoRope(head_dim=head_dim, max_position_embeddings=rope.reach(), rope_theta=rope.rope_theta)
        scale = (traits.query_pre_attn_scalar or head_dim) ** -0.5 if traits.scale_attn_weights else 1.0
        return AttentionSpec(
            heads=heads,
            kv_heads=settings.num_key_value_heads or heads,
            head_dim=head_dim,
            scale=scale / (index + 1) if traits.scale_attn_by_inverse_layer_idx else scale,
            rope=rope,
            window=settings.sliding_window if slides and 0 < (settings.sliding_window or 0) < rope.reach() else None,
            qkv_bias=traits.qkv_bias or settings.attention_bias,
            output_bias=settings.attention_bias,
            qk_norm=traits.use_qk_norm,
            cap=traits.attn_logit_softcapping,
            sinks=self.sinks,
            gated=self.gated_attention,
        )


def _latent(settings: Settings, traits: Traits, latent: Latent) -> AttentionSpec:
    rope = read_rope(settings, traits, "full_attention", latent.qk_rope_head_dim)
    head_dim = latent.qk_nope_head_dim + latent.qk_rope_head_dim
    mscale_factor = rope.mscale_factor(rope.mscale_all_dim) if isinstance(rope, YarnRope) else 1.0
    return MlaSpec(
        heads=settings.num_attention_heads,
        kv_heads=settings.num_attention_heads,
        head_dim=head_dim,
        scale=head_dim**-0.5 * mscale_factor**2,
        rope=rope,
        window=None,
        qkv_bias=settings.attention_bias,
        output_bias=settings.attention_bias,
        qk_norm=False,
        latent=LatentSpec(latent.kv_lora_rank, latent.q_lora_rank, latent.v_head_dim, bool(latent.rope_interleave)),
    )


def _delta(settings: Settings, keys: Recurrent | None, index: int) -> GatedDeltaNetSpec | None:
    types = settings.layer_types
    if not (types[index] == "linear_attention" if types else keys and (index + 1) % keys.full_attention_interval):
        return None
    if keys is None or ACTIVATIONS[settings.hidden_act] != "silu":
        raise StartupError("config.json has linear_attention layers, which need a family that has them, and SiLU.")
    heads = keys.linear_num_key_heads, keys.linear_num_value_heads
    dims = keys.linear_key_head_dim, keys.linear_value_head_dim
    return GatedDeltaNetSpec(*heads, *dims, keys.linear_conv_kernel_dim, keys.interleaved_projections)


def _sparse(dense: MlpSpec, mixture: Mixture, hidden_size: int, mxfp4: bool) -> MoeSpec:
    width = mixture.moe_intermediate_size or dense.width
    if mxfp4 and (width % MX_BLOCK or hidden_size % MX_BLOCK):
        raise StartupError(f"MXFP4 has blocks of {MX_BLOCK} weights, and the experts are {hidden_size} by {width}.")
    shared_width = mixture.shared_expert_intermediate_size or mixture.n_shared_experts * width
    groups, top_groups = mixture.groups()
    routing = Routing(
        top_k=mixture.num_experts_per_tok,
        scoring=mixture.scoring_func,
        normalize=mixture.norm_topk_prob,
        scale=mixture.routed_scaling_factor,
        groups=groups,
        top_groups=top_groups,
        group_leaders=1 if mixture.topk_method == "group_limited_greedy" else 2,
    )
    return MoeSpec(
        experts=mixture.num_experts,
        expert=replace(dense, width=width),
        routing=routing,
        router_bias=dense.bias,
        score_correction_bias=mixture.score_correction,
        shared=replace(dense, width=shared_width) if shared_width else None,
        shared_gate=mixture.shared_expert_gate,
        clamp=Clamp(mixture.swiglu_limit, mixture.swiglu_alpha) if mixture.swiglu_limit else None,
        mxfp4=mxfp4,
    )
