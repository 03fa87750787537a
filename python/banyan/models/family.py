"""A family: how its config.json becomes a decoder's spec, and how its weights are named."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from banyan.layers.attention import AttentionSpec
from banyan.layers.mlp import MlpSpec
from banyan.layers.moe import MoeSpec
from banyan.models.decoder import DecoderSpec, LayerSpec
from banyan.models.settings import ACTIVATIONS, Mixture, Settings, Traits, convert, read_rope
from banyan.models.weight_map import LLAMA_WEIGHTS, WeightMap
from banyan_kernel.experts import Routing

Keys = dict[str, Any]


@dataclass(frozen=True)
class Family:
    """Of the keys of `Traits` and `Mixture`, a family heeds those that it has a default for."""

    defaults: Keys = field(default_factory=dict)  # for keys that config.json may leave out
    fixed: Keys = field(default_factory=dict)  # for keys that the family's reference model ignores, or lacks
    spellings: dict[str, str] = field(default_factory=dict)  # the family's names for keys, and ours
    slides: Callable[[Settings, Traits, int], bool] = lambda settings, traits, layer: True  # without layer_types
    weight_map: WeightMap = LLAMA_WEIGHTS

    def spec(self, config: Keys) -> DecoderSpec:
        keys = self.defaults | config | {ours: config[its] for its, ours in self.spellings.items() if its in config}
        own = {key: keys[key] for key in self.defaults} | self.fixed
        settings, traits = (
            convert(keys | self.fixed, Settings, "model settings"),
            convert(own, Traits, "model settings"),
        )
        mixture = convert(own, Mixture, "expert settings") if own.get("num_experts") else None
        layers = tuple(
            LayerSpec(self._attention(settings, traits, index), _feed_forward(settings, mixture, index))
            for index in range(settings.num_hidden_layers)
        )
        return DecoderSpec(
            vocab_size=settings.vocab_size,
            hidden_size=settings.hidden_size,
            context_length=max(layer.attention.rope.reach() for layer in layers),
            norm_eps=settings.rms_norm_eps,
            tied_head=settings.tie_word_embeddings,
            layers=layers,
            draft_layers=traits.num_nextn_predict_layers,
        )

    def _attention(self, settings: Settings, traits: Traits, index: int) -> AttentionSpec:
        heads, types = settings.num_attention_heads, settings.layer_types
        head_dim = settings.head_dim or settings.hidden_size // heads
        slides = types[index] == "sliding_attention" if types else self.slides(settings, traits, index)
        return AttentionSpec(
            heads=heads,
            kv_heads=settings.num_key_value_heads or heads,
            head_dim=head_dim,
            scale=head_dim**-0.5,
            rope=read_rope(settings, "sliding_attention" if slides else "full_attention", head_dim),
            window=(settings.sliding_window or None) if slides else None,
            qkv_bias=traits.qkv_bias or settings.attention_bias,
            output_bias=settings.attention_bias,
            qk_norm=traits.use_qk_norm,
        )


def _feed_forward(settings: Settings, mixture: Mixture | None, index: int) -> MlpSpec | MoeSpec:
    dense = MlpSpec(settings.intermediate_size, ACTIVATIONS[settings.hidden_act], settings.mlp_bias)
    if mixture is None or not mixture.is_sparse(index):
        return dense
    width = mixture.moe_intermediate_size or dense.width
    shared_width = mixture.shared_expert_intermediate_size or mixture.n_shared_experts * width
    routing = Routing(
        top_k=mixture.num_experts_per_tok,
        scoring=mixture.scoring_func,
        normalize=mixture.norm_topk_prob,
        scale=mixture.routed_scaling_factor,
        groups=mixture.n_group,
        top_groups=mixture.topk_group,
    )
    return MoeSpec(
        experts=mixture.num_experts,
        expert=replace(dense, width=width),
        routing=routing,
        router_bias=dense.bias,
        preference=mixture.score_correction,
        shared=replace(dense, width=shared_width) if shared_width else None,
        shared_gate=mixture.shared_expert_gate,
    )
