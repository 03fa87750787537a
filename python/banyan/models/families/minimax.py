"""MiniMax M2: Mixtral's layout, with sigmoid routing, partial rope, and QK norms that span all heads."""

from dataclasses import dataclass

from banyan.layers.mixers.attention import AttentionSpec
from banyan.layers.mixers.attention_variants import WideQkNormSpec
from banyan.models.families.decoder import DecoderFamily, DecoderKeys
from banyan.models.families.family import Keys
from banyan.models.families.llama import MIXTRAL
from banyan.models.families.settings import LOCAL_EXPERTS, NO_BIASES, Count, convert
from banyan.weights.names import NameRule


@dataclass(frozen=True, kw_only=True)
class MiniMaxM2Family(DecoderFamily):
    def flatten(self, config: Keys) -> Keys:
        keys = super().flatten(config)
        if keys.get("rotary_dim") and not keys.get("partial_rotary_factor"):
            rotary_dim = convert(keys["rotary_dim"], Count, "rotary_dim")
            keys["partial_rotary_factor"] = rotary_dim / convert(keys["head_dim"], Count, "head_dim")
        return keys

    def attention(self, keys: DecoderKeys, index: int) -> AttentionSpec:
        return WideQkNormSpec(**vars(super().attention(keys, index)))


MINIMAX_M2 = MiniMaxM2Family(
    defaults={
        "max_position_embeddings": 196_608,
        "rope_theta": 5e6,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "num_experts": 256,
        "num_experts_per_tok": 8,
    },
    fixed=NO_BIASES | {"sliding_window": None, "scoring_func": "sigmoid", "score_correction": True},
    spellings=LOCAL_EXPERTS,
    weight_map=(*MIXTRAL.weight_map, NameRule(r"\.mlp\.(e_score_correction_bias)$", r".mlp.gate.\1")),
)
