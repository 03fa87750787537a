"""The head while it learns: EagleHead's forward pass, with gradients, for every origin of a draft at once."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from banyan.layers.rope import RopeSpec, rope_table
from banyan.models.transformer import Transformer
from banyan.protocol.cache_spec import Snapshot
from banyan.speculative.head_files import default_taps
from banyan.training.attention import attend

DEPTH = 3
LAYER = "midlayer"


class Student:
    """`weights` are the float32 masters, by published name. `vocabulary` has the token id of each logit, ascending."""

    def __init__(self, target: Transformer, vocabulary: Tensor, longest: int) -> None:
        self._target = target
        self.vocabulary = vocabulary
        layers = len(target.layers)
        attention = target.spec.attentions[-1]
        self._attention = attention
        self._inner = _mlp_width(target)
        # The target's layers whose outputs the head reads: EAGLE-3's auxiliary hidden states.
        self.taps = tuple(sorted({min(max(tap, 1), layers) for tap in default_taps(layers)}))
        # Gradients would underflow in float16.
        self.dtype = torch.float32 if target.dtype == torch.float32 else torch.bfloat16
        head_rows = target.head.weight[vocabulary]
        self.output = head_rows.to(self.dtype) if isinstance(head_rows, Tensor) else head_rows.dense(self.dtype)
        self.weights = {name: x.to(vocabulary.device).requires_grad_() for name, x in self._first_weights().items()}
        rope = RopeSpec(
            head_dim=attention.head_dim, max_position_embeddings=longest, rope_theta=attention.rope.rope_theta
        )
        cos, sin = rope_table(rope, longest + DEPTH).to(self.output).chunk(2, 1)
        self._cos = torch.cat([cos, cos], 1)
        self._sin = torch.cat([-sin, sin], 1)

    def unroll(self, tokens: Tensor, tapped: list[Tensor]) -> Iterator[Tensor]:
        """[rows, width, logits] for each depth d. At origin t, they are for what follows token t + 1 + d."""
        spec = self._attention
        width = tokens.shape[1]
        weights = {name.removeprefix(f"{LAYER}."): x.to(self.dtype) for name, x in self.weights.items()}

        def normed(x: Tensor, name: str) -> Tensor:
            return F.rms_norm(x.to(self.dtype), x.shape[-1:], weights[name], self._target.spec.norm_eps)

        def heads(x: Tensor, name: str) -> Tensor:
            return F.linear(x, weights[f"self_attn.{name}_proj"]).unflatten(2, (-1, spec.head_dim))

        def rotated(x: Tensor, depth: int) -> Tensor:
            cos, sin = (table[depth : depth + width, None] for table in (self._cos, self._sin))
            return torch.addcmul(x * cos, x.roll(spec.head_dim // 2, -1), sin)

        states = F.linear(torch.cat([normed(x, f"fc_norm.{i}") for i, x in enumerate(tapped)], 2), weights["fc"])
        embedded = normed(F.embedding(tokens, self._target.embedding), "input_layernorm")
        itself = torch.eye(width, dtype=torch.bool, device=tokens.device)
        earlier = torch.ones_like(itself).tril()
        keys = []
        values = []
        for depth in range(DEPTH):
            x = torch.cat([embedded.roll(-1 - depth, 1), normed(states, "hidden_norm")], 2)
            keys.append(rotated(heads(x, "k"), depth))
            values.append(heads(x, "v"))
            # A draft sees the text up to its origin, whose keys are those of depth 0, and then only itself.
            visible = torch.cat([earlier, *[itself] * depth], 1) if depth else None
            q = rotated(heads(x, "q"), depth).transpose(1, 2)
            k = torch.cat(keys, 1).transpose(1, 2)
            v = torch.cat(values, 1).transpose(1, 2)
            stream = states + F.linear(attend(q, k, v, spec.scale, visible).flatten(2), weights["self_attn.o_proj"])
            x = normed(stream, "post_attention_layernorm")
            gated = F.silu(F.linear(x, weights["mlp.gate_proj"])) * F.linear(x, weights["mlp.up_proj"])
            states = normed(stream + F.linear(gated, weights["mlp.down_proj"]), "norm")
            yield F.linear(states, self.output)

    def published_config(self) -> dict[str, Any]:
        spec = self._target.spec
        attention = self._attention
        config = {
            "architectures": ["LlamaForCausalLMEagle3"],
            "model_type": "llama",
            "num_hidden_layers": 1,
            "hidden_size": spec.hidden_size,
            "intermediate_size": self._inner,
            "hidden_act": "silu",
            "num_attention_heads": attention.heads,
            "num_key_value_heads": attention.kv_heads,
            "head_dim": attention.head_dim,
            "rms_norm_eps": spec.norm_eps,
            "rope_theta": attention.rope.rope_theta,
            "max_position_embeddings": attention.rope.reach(),
            "vocab_size": spec.vocab_size,
            "draft_vocab_size": len(self.vocabulary),
            "tie_word_embeddings": False,
            "torch_dtype": str(self.dtype).removeprefix("torch."),
            "fc_norm": True,
            "norm_output": True,
        }
        if self.taps != default_taps(len(spec.layers)):
            config["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": [tap - 1 for tap in self.taps]}
        return config

    def published_tensors(self) -> dict[str, Tensor]:
        weights = self.weights | {"lm_head": self.output}
        vocabulary = self.vocabulary.cpu()
        return {f"{name}.weight": x.detach().to(self.dtype).cpu() for name, x in weights.items()} | {
            "d2t": vocabulary - torch.arange(len(vocabulary)),
            "t2d": torch.isin(torch.arange(self._target.spec.vocab_size), vocabulary),
        }

    def _first_weights(self) -> dict[str, Tensor]:
        hidden = self._target.spec.hidden_size
        inner = self._inner
        spec = self._attention
        generator = torch.Generator().manual_seed(0)

        def drawn(outputs: int, inputs: int) -> Tensor:
            return torch.randn(outputs, inputs, generator=generator) * inputs**-0.5

        assert self._target.norm is not None
        layer = {
            "self_attn.q_proj": drawn(spec.heads * spec.head_dim, 2 * hidden),
            "self_attn.k_proj": drawn(spec.kv_heads * spec.head_dim, 2 * hidden),
            "self_attn.v_proj": drawn(spec.kv_heads * spec.head_dim, 2 * hidden),
            "self_attn.o_proj": torch.zeros(hidden, spec.heads * spec.head_dim),
            "mlp.gate_proj": drawn(inner, hidden),
            "mlp.up_proj": drawn(inner, hidden),
            "mlp.down_proj": torch.zeros(hidden, inner),
            **{name: torch.ones(hidden) for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm")},
        }
        return {
            "fc": drawn(hidden, len(self.taps) * hidden),
            **{f"fc_norm.{i}": torch.ones(hidden) for i in range(len(self.taps))},
            **{f"{LAYER}.{name}": x for name, x in layer.items()},
            "norm": self._target.norm.weight.to(torch.float32, copy=True),
        }


def _mlp_width(target: Transformer) -> int:
    hidden = target.spec.hidden_size
    if any(isinstance(cache.retention, Snapshot) for cache in target.caches):
        return 4 * hidden  # such a model's widest block may be a recurrent one, or many experts of a narrow latent
    return max(target.spec.intermediate_size, 2 * hidden)  # an expert is too narrow
