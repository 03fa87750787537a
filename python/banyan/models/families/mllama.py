"""The text model of Llama 3.2 Vision: Llama, with gated cross-attention layers among its own.

Text before the first image sees none, as in Meta's code. In transformers it attends to all of them, so the logits
differ from transformers' unless an image comes first. The tests mask that attention in transformers.
"""

from dataclasses import dataclass, replace

from banyan.layers.block import BlockSpec, LayerSpec
from banyan.layers.mixers.cross_attention import CrossAttentionSpec, ImageGateSpec
from banyan.models.families.decoder import DecoderFamily, DecoderKeys
from banyan.models.families.family import Keys
from banyan.models.families.llama import LLAMA
from banyan.models.spec import LmHeadSpec, TransformerSpec
from banyan.settings.config import StartupError
from banyan.weights.names import LLAMA_WEIGHTS, NameRule

INPUT_ONLY_TOKENS = 8  # the image's token is among them


@dataclass(frozen=True, kw_only=True)
class MllamaFamily(DecoderFamily):
    def spec(self, config: Keys) -> TransformerSpec:
        spec = super().spec(config)
        head = LmHeadSpec(input_only_tokens=INPUT_ONLY_TOKENS)
        return replace(spec, vocab_size=spec.vocab_size + INPUT_ONLY_TOKENS, head=head)

    def layer(self, keys: DecoderKeys, index: int) -> LayerSpec:
        """Each layer has one cache. A cross layer keeps its KV in the pages of the layer after it."""
        crossing = self.fixed["cross_attention_layers"]
        if index not in crossing:
            return super().layer(keys, index)
        if index + 1 in crossing or index + 1 == keys.common.num_hidden_layers:
            raise StartupError(f"cross_attention_layers is {crossing}, and a layer of self attention must follow each.")
        attention = CrossAttentionSpec(replace(self.attention(keys, index), qk_norm=True), shares=index + 1)
        return (
            BlockSpec("cross_attn", ImageGateSpec(attention, cross_cache_index=index), "input_layernorm"),
            BlockSpec("mlp", ImageGateSpec(self.mlp(keys), cross_cache_index=index), "post_attention_layernorm"),
        )


MLLAMA = MllamaFamily(
    defaults=LLAMA.defaults,
    fixed=LLAMA.fixed,
    weight_map=(
        *LLAMA_WEIGHTS,
        NameRule(r"\.cross_attn_attn_gate$", ".cross_attn.tanh_gate"),
        NameRule(r"\.cross_attn_mlp_gate$", ".mlp.tanh_gate"),
    ),
)
