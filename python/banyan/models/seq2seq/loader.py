"""Builds an encoder-decoder from a checkpoint."""

from dataclasses import replace

import torch

from banyan.hub.checkpoint import locate, read_json
from banyan.models.family import Keys
from banyan.models.load import allocating, choose_context, choose_dtype
from banyan.models.seq2seq.families import Seq2SeqFamily
from banyan.models.seq2seq.model import Seq2Seq
from banyan.settings import compatibility
from banyan.settings.config import ModelConfig, StartupError
from banyan.weights.model_weights import Weights

SHARED, HEAD = "shared.weight", "lm_head.weight"
LONGEST = 1 << 16  # that --context-length may ask of relative positions, which have no end of their own


def load_seq2seq(config: ModelConfig, keys: Keys, family: Seq2SeqFamily, device: torch.device) -> Seq2Seq:
    compatibility.check(config, compatibility.ENCODER_DECODER)
    spec, dtype = family.spec(keys), choose_dtype(config.dtype, keys, device)
    longest = choose_context(config.context_length or spec.max_tokens, LONGEST if spec.buckets else spec.max_tokens)
    weights = Weights(config, keys, family.weight_map, dtype, device, longest)
    for stack in "encoder", "decoder":  # the one embedding is saved under any of its names
        weights.tie(f"{stack}.embed_tokens.weight", SHARED)
    tied = (spec.tied_head or not weights.is_stored(HEAD)) and weights.tie(HEAD, SHARED)
    spec = replace(spec, max_tokens=longest, tied_head=tied, logit_bias=weights.is_stored("final_logits_bias"))
    with allocating(dtype, device):
        model = Seq2Seq(spec, _start_ids(config, keys, spec.vocab_size), weights)
        weights.load()
    return model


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
