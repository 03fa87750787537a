"""Random EAGLE heads in the published layouts, and their forward pass in plain torch, from the layouts alone."""

import json
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from safetensors.torch import save_file

HEADS, KV_HEADS, HEAD_DIM, WIDTH, EPS, THETA = 4, 1, 64, 96, 1e-5, 5000.0


@dataclass
class Layout:
    third: bool = True
    prefix: str = "midlayer"
    options: dict = field(default_factory=dict)
    speculators: bool = False
    taps: tuple = (2, 3, 4)  # as the layout's rules give them for a target of 7 layers
    pickled: bool = False
    fc_bias: bool = False
    draft_vocab: int | None = 200

    @property
    def algorithm(self):
        return "EAGLE3" if self.third else "EAGLE"


LAYOUTS = {
    "eagle": Layout(False, "layers.0", taps=(7,), pickled=True, fc_bias=True),
    "eagle, no bias": Layout(False, "layers.0", taps=(7,)),
    "eagle3": Layout(),
    "eagle3, own layers": Layout(
        options={"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 4]}, "norm_before_fc": True},
        taps=(1, 5),
        draft_vocab=None,
    ),
    "eagle3, last state": Layout(options={"eagle_config": {"use_aux_hidden_state": False}}, taps=(7,), pickled=True),
    "eagle3.1": Layout(options={"fc_norm": True, "norm_output": True}),
    "speculators": Layout(
        prefix="layers.0", options={"eagle_aux_hidden_state_layer_ids": [1, 3, 6]}, speculators=True, taps=(1, 3, 6)
    ),
}


def write_head(folder, layout, hidden, vocab):
    """Returns the tensors."""
    generator, inputs = torch.Generator().manual_seed(0), 2 * hidden if layout.third else hidden
    attention = {
        "q": (HEADS * HEAD_DIM, inputs),
        "k": (KV_HEADS * HEAD_DIM, inputs),
        "v": (KV_HEADS * HEAD_DIM, inputs),
    }
    layer = {f"self_attn.{name}_proj": shape for name, shape in (attention | {"o": (hidden, HEADS * HEAD_DIM)}).items()}
    layer |= {"mlp.gate_proj": (WIDTH, hidden), "mlp.up_proj": (WIDTH, hidden), "mlp.down_proj": (hidden, WIDTH)}
    layer["post_attention_layernorm"] = (hidden,)
    shapes = {"fc": (hidden, 2 * hidden), "embed_tokens": (vocab, hidden)}
    if layout.third:
        layer |= {"input_layernorm": (hidden,), "hidden_norm": (hidden,)}
        shapes = {"norm": (hidden,), "lm_head": (layout.draft_vocab or vocab, hidden)}
        shapes |= {"fc": (hidden, len(layout.taps) * hidden)} if len(layout.taps) > 1 else {}
        shapes |= {"embed_tokens": (vocab, hidden)} if layout.speculators else {}
        shapes |= {"input_norm": (len(layout.taps) * hidden,)} if "norm_before_fc" in layout.options else {}
        shapes |= {f"fc_norm.{i}": (hidden,) for i in range(3) if "fc_norm" in layout.options}
    tensors = {}
    for name, shape in (shapes | {f"{layout.prefix}.{name}": shape for name, shape in layer.items()}).items():
        noise = torch.randn(shape, generator=generator)
        tensors[f"{name}.weight"] = 1 + 0.3 * noise if len(shape) == 1 else noise * shape[1] ** -0.5
    if layout.fc_bias:
        tensors["fc.bias"] = torch.randn(hidden, generator=generator)
    if layout.third and layout.draft_vocab:
        kept = torch.randperm(vocab, generator=generator)[: layout.draft_vocab].sort().values
        tensors["d2t"], tensors["t2d"] = kept - torch.arange(len(kept)), torch.isin(torch.arange(vocab), kept)

    config = {"hidden_size": hidden, "vocab_size": vocab, "intermediate_size": WIDTH, "num_hidden_layers": 1}
    config |= {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "head_dim": HEAD_DIM}
    config |= {"rms_norm_eps": EPS, "rope_theta": THETA, "max_position_embeddings": 64}
    if layout.speculators:
        config = {"speculators_model_type": "eagle3", "transformer_layer_config": config, "target_hidden_size": None}
    folder.mkdir(exist_ok=True)
    extra = {"draft_vocab_size": layout.draft_vocab} if layout.third else {}
    (folder / "config.json").write_text(json.dumps(config | extra | layout.options))
    if layout.pickled:
        torch.save(tensors, folder / "pytorch_model.bin")
    else:
        save_file(tensors, folder / "model.safetensors")
    return tensors


@torch.no_grad()
def draft_logits(layout, tensors, target, text, drafts):
    """The head's logits for what follows `text`, whose last token the target has not seen, and then `drafts`."""

    def weight(name):
        return tensors.get(f"{layout.prefix}.{name}.weight", tensors.get(f"{name}.weight"))

    def norm(x, name):
        return F.rms_norm(x, x.shape[-1:], weight(name), EPS)

    def heads(x, name, rotate=True):
        x = F.linear(x, weight(f"self_attn.{name}_proj")).unflatten(1, (-1, HEAD_DIM)).transpose(0, 1)
        angles = torch.arange(x.shape[1])[:, None] * THETA ** -(torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)
        turned = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
        return (torch.cat([turned.real, turned.imag], -1) if rotate else x)[None]

    layers = target(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states  # the last is after the norm
    tapped = [layers[tap][0] for tap in layout.taps]
    if "fc_norm" in layout.options:
        tapped = [norm(x, f"fc_norm.{i}") for i, x in enumerate(tapped)]
    states = torch.cat(tapped, 1)
    if len(tapped) > 1:
        states = F.linear(norm(states, "input_norm") if "norm_before_fc" in layout.options else states, weight("fc"))
    embedding = weight("embed_tokens") if layout.speculators else target.model.embed_tokens.weight
    for depth in range(len(drafts) + 1):
        embedded = embedding[text[1:] + drafts[:depth]]
        if layout.third:
            x = torch.cat([norm(embedded, "input_layernorm"), norm(states, "hidden_norm")], 1)
            stream = norm(states, "hidden_norm") if layout.speculators else states
        else:
            stream = x = F.linear(torch.cat([embedded, states], 1), weight("fc"), tensors.get("fc.bias"))
        q, k, v = heads(x, "q"), heads(x, "k"), heads(x, "v", rotate=False)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)[0, :, -1].flatten()
        stream = stream[-1] + F.linear(attended, weight("self_attn.o_proj"))
        gate, up = (F.linear(norm(stream, "post_attention_layernorm"), weight(f"mlp.{n}_proj")) for n in ("gate", "up"))
        stream = stream + F.linear(F.silu(gate) * up, weight("mlp.down_proj"))
        states = torch.cat([states, (norm(stream, "norm") if "norm_output" in layout.options else stream)[None]])
    return F.linear(norm(stream, "norm"), weight("lm_head")) if layout.third else target.lm_head(stream)
