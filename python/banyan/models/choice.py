"""Chooses between our decoder and transformers' code for a checkpoint."""

import logging

import torch

from banyan.distributed.groups import ALONE, ParallelContext
from banyan.hub.checkpoint import find_architecture, read_model_config
from banyan.media.families import find_vision
from banyan.models.cross_decoder import load_cross_decoder
from banyan.models.families import FAMILIES, find_family
from banyan.models.interface import Model
from banyan.models.load import load_model
from banyan.models.seq2seq.families import SEQ2SEQ_FAMILIES
from banyan.models.seq2seq.loader import load_seq2seq
from banyan.settings.config import ModelConfig

logger = logging.getLogger(__name__)


def open_model(config: ModelConfig, device: torch.device, parallel: ParallelContext = ALONE) -> Model:
    keys = read_model_config(config)
    if seq2seq := find_architecture(keys, SEQ2SEQ_FAMILIES):
        return load_seq2seq(config, keys, seq2seq, device)
    vision, is_named = find_vision(keys), isinstance(keys.get("architectures"), list)
    has_family = vision or find_architecture(keys, FAMILIES) or not is_named  # find_family words that error
    if config.model_impl == "native" or (config.model_impl == "auto" and has_family):
        if vision and vision.crosses:
            return load_cross_decoder(config, keys, find_family(keys), device)
        return load_model(config, device, parallel)
    from banyan.models.fallback.loader import load_with_transformers  # importing transformers takes seconds

    model = load_with_transformers(config, keys, device)
    logger.info("The model runs on transformers' code.%s", "" if model.capturable else " It cannot run in CUDA graphs.")
    return model
