"""Reads a head in any of the published layouts, and refuses one that does not fit its target."""

import re
from typing import Any

import msgspec
import torch
from safetensors.torch import load_file
from torch import Tensor

from banyan.hub.checkpoint import locate, read_json
from banyan.layers.parameters import Parameters
from banyan.models.families import FAMILIES
from banyan.models.settings import Count, convert
from banyan.models.transformer import Decoder, DecoderSpec
from banyan.settings.config import Config, StartupError
from banyan.speculative.draft_layer import DraftLayer, load_draft_layer
from banyan.speculative.head import LAYER, Head, HeadSpec
from banyan.weights.fit import fill_at_random, misfits


class Options(msgspec.Struct, frozen=True):
    """The keys that a head's config.json has beside a decoder's."""

    speculators_model_type: str | None = None
    draft_vocab_size: Count | None = None
    target_hidden_size: Count | None = None
    eagle_aux_hidden_state_layer_ids: list[int] | None = None
    use_aux_hidden_state: bool = True
    norm_before_residual: bool | None = None
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False


def default_taps(layers: int) -> tuple[int, ...]:
    return 2, layers // 2, layers - 3


def load_head(config: Config, target: Decoder) -> Head | DraftLayer:
    source, algorithm = config.speculation.speculative_draft_model_path, config.speculation.speculative_algorithm
    if algorithm == "NEXTN":
        return load_draft_layer(config.model, target)
    is_eagle3 = algorithm == "EAGLE3"
    if not source and target.spec.draft_layers:
        raise StartupError("EAGLE needs --speculative-draft-model-path. For the model's own draft layer, use NEXTN.")
    if not source:
        raise StartupError("EAGLE needs --speculative-draft-model-path. `banyan train-draft` makes a head.")
    keys = read_json(locate(source, config.model) / "config.json")
    if not keys:
        raise StartupError(f"The draft head {source} has no config.json.")
    tensors = {} if config.model.load_format == "dummy" else _read_tensors(source, config)
    if tensors and is_eagle3 != (f"{LAYER}.hidden_norm.weight" in tensors):
        other = "EAGLE" if is_eagle3 else "EAGLE3"
        raise StartupError(f"The draft head {source} is for --speculative-algorithm {other}.")
    offsets = tensors.pop("d2t", None)
    for copied in ["t2d"] if is_eagle3 else ["embed_tokens.weight", "lm_head.weight"]:
        tensors.pop(copied, None)

    parameters = Parameters(target.dtype, target.embedding.device, target.spec.context_length)
    head = Head(_spec(keys, tensors, target.spec, is_eagle3), target, parameters)
    if not tensors:
        fill_at_random(parameters.targets)
        return head
    _refuse(misfits({name: tuple(tensor.shape) for name, tensor in tensors.items()}, parameters.targets))
    for name, tensor in tensors.items():
        parameters.targets[name].copy_(tensor)
    if offsets is not None and offsets.shape == head.vocabulary.shape:
        head.vocabulary += offsets.to(head.vocabulary)
    elif offsets is not None or len(head.vocabulary) != target.spec.vocab_size:
        _refuse([f"Its {len(head.vocabulary):,} logits need a d2t of as many entries."])
    if not 0 <= head.vocabulary.min() <= head.vocabulary.max() < target.spec.vocab_size:
        _refuse([f"Its d2t leads outside the model's {target.spec.vocab_size:,} tokens."])
    return head


def _spec(keys: dict[str, Any], tensors: dict[str, Tensor], target: DecoderSpec, is_eagle3: bool) -> HeadSpec:
    options = convert(keys | (keys.get("eagle_config") or {}), Options, "draft head's settings")
    decoder = FAMILIES["LlamaForCausalLM"].spec(keys.get("transformer_layer_config") or keys)
    speculators, layers = options.speculators_model_type is not None, len(target.layers)
    fuses_taps, own_embedding = is_eagle3 and options.use_aux_hidden_state, "embed_tokens.weight" in tensors
    taps = default_taps(layers) if fuses_taps else (layers,)
    if fuses_taps and options.eagle_aux_hidden_state_layer_ids:
        # The speculators format names the layers whose input is read, and the others those whose output is.
        taps = tuple(index + (not speculators) for index in options.eagle_aux_hidden_state_layer_ids)
    expects = options.target_hidden_size if fuses_taps and own_embedding else None
    sizes = {
        "hidden size": (expects or decoder.hidden_size, target.hidden_size),
        "vocabulary size": (decoder.vocab_size, target.vocab_size),
    }
    _refuse(
        [
            f"It is for a {name} of {its:,}, and the model's is {ours:,}."
            for name, (its, ours) in sizes.items()
            if its != ours
        ]
    )
    if len(decoder.layers) != 1:
        _refuse([f"It has {len(decoder.layers)} layers, and only heads of one are supported."])
    if not all(0 <= tap <= layers for tap in taps):
        _refuse([f"It reads the input of layers {list(taps)}, and the model has {layers}."])
    common = decoder.layers[0], decoder.hidden_size, decoder.norm_eps, taps
    if not is_eagle3:
        return HeadSpec(*common, fc_bias="fc.bias" in tensors)
    return HeadSpec(
        *common,
        is_eagle3=True,
        fc_bias="fc.bias" in tensors,
        vocab_size=options.draft_vocab_size or decoder.vocab_size,
        own_embedding=own_embedding,
        fuses_taps=fuses_taps,
        norm_before_fc=options.norm_before_fc,
        fc_norm=options.fc_norm,
        norm_before_residual=speculators if options.norm_before_residual is None else options.norm_before_residual,
        norm_output=options.norm_output,
    )


def _read_tensors(source: str, config: Config) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for pattern in "model*.safetensors", "pytorch_model*.bin":
        for path in sorted(locate(source, config.model, [pattern]).glob(pattern)):
            try:
                tensors |= torch.load(path, "cpu", weights_only=True) if path.suffix == ".bin" else load_file(path)
            except Exception as error:  # a damaged pickle fails in many ways
                raise StartupError(f"{path} is damaged, or holds more than tensors: {error}") from error
        if tensors:
            renamed = {re.sub(r"^midlayer", LAYER, name.removeprefix("model.")): x for name, x in tensors.items()}
            return {name: tensor for name, tensor in renamed.items() if ".rotary_emb." not in name}
    raise StartupError(f"The draft head {source} has neither model.safetensors nor pytorch_model.bin.")


def _refuse(faults: list[str]) -> None:
    if faults:
        raise StartupError(" ".join(["The draft head does not fit the model.", *faults]))
