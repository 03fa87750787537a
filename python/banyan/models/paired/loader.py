"""Builds an encoder-decoder from a checkpoint."""

from dataclasses import replace

import torch

from banyan.checkpoint import locate, read_json
from banyan.config import ModelConfig, StartupError
from banyan.layers.parameters import Parameters
from banyan.models.family import Keys
from banyan.models.loader import allocating, choose_context, choose_dtype, fill, fill_at_random
from banyan.models.paired.families import PairedFamily
from banyan.models.paired.model import Paired
from banyan.models.weight_files import Stored, find_tensors
from banyan.models.weight_map import translate

SHARED, HEAD = "shared.weight", "lm_head.weight"
LONGEST = 1 << 16  # that --context-length may ask of relative positions, which have no end of their own


def load_paired(config: ModelConfig, keys: Keys, family: PairedFamily, device: torch.device) -> Paired:
    if config.model_impl == "transformers":
        raise StartupError("This model is an encoder-decoder, and --model-impl transformers serves only causal ones.")
    if keys.get("quantization_config"):
        raise StartupError("config.json has a quantization_config, and an encoder-decoder must be unquantized.")
    spec, dtype = family.spec(keys), choose_dtype(config.dtype, keys, device)
    longest = choose_context(config.context_length or spec.max_tokens, LONGEST if spec.buckets else spec.max_tokens)
    tensors = {} if config.load_format == "dummy" else translate(find_tensors(config), family.weight_map)
    _merge_embeddings(tensors)
    spec = replace(spec, max_tokens=longest, tied_head=HEAD not in tensors, logit_bias="final_logits_bias" in tensors)
    parameters = Parameters(dtype, device, longest)
    with allocating(dtype, device):
        model = Paired(spec, _start_ids(config, keys, spec.vocab_size), parameters)
    if config.load_format == "dummy":
        fill_at_random(parameters.targets)
    else:
        fill(parameters, tensors, device)
    return model


def _merge_embeddings(tensors: dict[str, Stored]) -> None:
    """The one matrix is saved under any of four names. A head that differs from it stays."""
    for name in "encoder.embed_tokens.weight", "decoder.embed_tokens.weight", HEAD:
        if name in tensors and (SHARED not in tensors or tensors[name].equals(tensors[SHARED])):
            tensors[SHARED] = tensors.pop(name)


def _start_ids(config: ModelConfig, keys: Keys, vocab_size: int) -> tuple[int, ...]:
    generation = read_json(locate(config.model_path, config) / "generation_config.json")
    keys = keys | {name: value for name, value in generation.items() if value is not None}
    keys |= config.json_model_override_args or {}
    names = ["decoder_start_token_id"] + ["forced_bos_token_id"] * (keys.get("forced_bos_token_id") is not None)
    for name in names:
        if type(keys.get(name)) is not int or not 0 <= keys[name] < vocab_size:
            raise StartupError(
                f"The checkpoint's {name} is {keys.get(name)!r}, and must be a token id under {vocab_size:,}. "
                "Set it with --json-model-override-args."
            )
    return tuple(keys[name] for name in names)
