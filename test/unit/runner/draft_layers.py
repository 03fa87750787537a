"""Tiny checkpoints with a built-in draft layer. It is transformers' MtpLayer, saved under the published names."""

import copy
import json
import re
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpLayer

from checkpoints import load_reference, randomize, write_checkpoint
from models.variants import VARIANTS
from vision_checkpoints import Reference, write_vision_checkpoint

QWEN_NAMES = {
    "mtp_block": "layers.0",
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "post_norm": "norm",
}


def is_qwen(model):
    return model.config.model_type.startswith("qwen")


def is_nemotron(model):
    return model.config.model_type == "nemotron_h"


def build_nemotron_layer(model):
    """transformers has no draft layer for this family, so its own blocks are put together as the config lists them."""
    config, first = copy.deepcopy(model.config), model.model.layers[0]
    config.layers_block_type, config.rms_norm_eps = config.mtp_layers_block_type, config.layer_norm_epsilon

    class Blocks(torch.nn.ModuleList):
        def __init__(self, config, _):
            super().__init__(type(first)(config, index) for index in range(len(config.layers_block_type)))

        def forward(self, x, attention_mask, **_):
            for block in self:
                x = block(x, attention_mask=attention_mask)
            return x

    return MtpLayer(config, Blocks, type(first.norm), 0).eval()


def build_layer(model):
    """It has full attention and any experts, whatever the model's last layer has."""
    if is_nemotron(model):
        return build_nemotron_layer(model)
    config = copy.deepcopy(model.config)
    last, index = model.model.layers[-1], len(model.model.layers)
    config.num_hidden_layers += 1
    for key, kind in ("layer_types", "full_attention"), ("mlp_layer_types", "sparse"):
        if getattr(config, key, None):
            setattr(config, key, [*getattr(config, key), kind])
    return MtpLayer(config, type(last), type(last.input_layernorm), index).eval()


def run_layer(model, layer, tokens, states):
    """Each of `states` is joined with the token after it."""
    embedded = model.get_input_embeddings()(tokens)
    length = tokens.shape[1]
    positions = torch.arange(1, length + 1)[None]
    rotary = None if is_nemotron(model) else model.model.rotary_emb
    rope = rotary and rotary(embedded, positions.expand(3, 1, -1) if hasattr(rotary, "mrope_section") else positions)
    causal = torch.full((1, 1, length, length), -torch.inf).triu(1)
    return layer(embedded, states, rope, causal, positions, None)


def published_name(model, name):
    if is_qwen(model):
        module, rest = name.split(".", 1)
        return f"mtp.{QWEN_NAMES[module]}.{rest}"
    if is_nemotron(model):
        name = name.replace("post_norm", f"{len(model.config.mtp_layers_block_type) - 1}.final_layernorm")
        return f"mtp.layers.{re.sub('^(?=enorm|hnorm|eh_proj)', '0.', name).removeprefix('mtp_block.')}"
    name = name.removeprefix("mtp_block.").replace("post_norm", "shared_head.norm")
    return f"model.layers.{len(model.model.layers)}.{name}"


def save(folder, model, layer):
    model.save_pretrained(folder, save_original_format=is_nemotron(model))
    own = layer.state_dict()
    if is_nemotron(model):
        for name in [name for name in own if ".experts." in name]:
            stem, part = name.rsplit(".", 1)
            own |= {f"{stem}.{expert}.{part}.weight": x for expert, x in enumerate(own.pop(name))}
    elif not is_qwen(model):
        own["embed_tokens.weight"] = model.model.embed_tokens.weight
        own["shared_head.head.weight"] = model.lm_head.weight
    path = folder / "model.safetensors"
    save_file(load_file(path) | {published_name(model, name): x.detach().clone() for name, x in own.items()}, path)


def write_model(folder, kind, copying=False, useless_layer=False, **changes):
    """Returns the model and the layer.

    With `copying`, blocks add little to the stream and the draft layer passes the embedding on. So both the model and
    the layer go mostly by the last token, and agree, unless the layer is left random and `useless_layer`.
    """
    family, settings = VARIANTS[kind]
    if family == "nemotron_h":
        settings = settings | {"num_nextn_predict_layers": 1}
    if copying:  # a tied head would choose the last token again and again
        settings = settings | {"tie_word_embeddings": False}
    model = load_reference(write_checkpoint(folder, family, original_format=False, **settings | changes))
    layer = build_layer(model)
    unit = 0 if is_qwen(model) else 1  # Qwen's norms add one to their weights
    for parameter in layer.parameters():
        parameter.data.fill_(unit if parameter.ndim == 1 else 0)
    randomize(layer, seed=1)
    if copying:
        for name, parameter in [*model.named_parameters(), *layer.named_parameters()]:
            if any(output in name for output in ("o_proj", "out_proj", "down_proj")):
                parameter.data *= 0.003
    if copying and not useless_layer:
        layer.enorm.weight.data.fill_(unit)
        layer.eh_proj.weight.data = torch.eye(*layer.eh_proj.weight.shape)
        layer.post_norm.weight.data = (
            model.model.norm_f if is_nemotron(model) else model.model.norm
        ).weight.data.clone()
    save(folder, model, layer)
    return model, layer


def write_seeing_model(folder, family):
    """A Qwen 3.5 with its vision tower and its draft layer."""
    whole = Reference(write_vision_checkpoint(folder, family, original_format=False)).model
    model = SimpleNamespace(config=whole.config.text_config, model=whole.model.language_model)
    layer = build_layer(model)
    for parameter in layer.parameters():
        parameter.data.zero_()
    randomize(layer, seed=1)
    path = folder / "model.safetensors"
    own = {published_name(model, name): x.clone() for name, x in layer.state_dict().items()}
    save_file(load_file(path) | own, path)
    return folder


def read_model(folder):
    """The model and the layer of a checkpoint that has a tensor for each expert."""
    model = load_reference(folder)
    layer = build_layer(model)
    tensors = load_file(folder / "model.safetensors")
    for name, parameter in layer.named_parameters():
        stem, is_stack, parts = published_name(model, name).partition(".experts.")
        if not is_stack:
            parameter.data = tensors[stem]
            continue
        parts = parts.removesuffix("_proj").split("_")
        for expert, matrix in enumerate(parameter.data):
            matrix.copy_(torch.cat([tensors[f"{stem}.experts.{expert}.{part}_proj.weight"] for part in parts]))
    return model, layer


def as_multimodal(folder):
    """Respells a Qwen 3.5 with experts as it is published: the text model has a prefix, and the draft layer none."""
    path = folder / "model.safetensors"
    tensors = {name.replace("model.", "model.language_model."): x for name, x in load_file(path).items()}
    save_file(tensors | {"model.visual.merger.norm.weight": torch.ones(16)}, path)
    text = json.loads((folder / "config.json").read_text()) | {"mtp_num_hidden_layers": 1}
    keys = {
        "architectures": ["Qwen3_5MoeForConditionalGeneration"],
        "model_type": "qwen3_5_moe",
        "quantization_config": text.pop("quantization_config", None),
        "text_config": text,
    }
    (folder / "config.json").write_text(json.dumps(keys))
