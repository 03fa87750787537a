"""Chooses between our decoder and transformers' code for a checkpoint."""

import logging

import torch

from banyan.checkpoint import read_model_config
from banyan.config import ModelConfig
from banyan.distributed.groups import ALONE, Place
from banyan.media.families import VISION_FAMILIES, find_vision
from banyan.models.cross_decoder import load_cross_decoder
from banyan.models.families import FAMILIES, find_family
from banyan.models.interface import Model
from banyan.models.loader import load_model
from banyan.models.seq2seq.families import SEQ2SEQ_FAMILIES
from banyan.models.seq2seq.loader import load_seq2seq

logger = logging.getLogger(__name__)


def open_model(config: ModelConfig, device: torch.device, place: Place = ALONE) -> Model:
    keys = read_model_config(config)
    names = keys.get("architectures")
    for name, family in SEQ2SEQ_FAMILIES.items():
        if isinstance(names, list) and name in names:
            return load_seq2seq(config, keys, family, device)
    has_family = not isinstance(names, list) or any(name in names for name in (*FAMILIES, *VISION_FAMILIES))
    if config.model_impl == "native" or (config.model_impl == "auto" and has_family):
        if (vision := find_vision(keys)) and vision.crosses:
            return load_cross_decoder(config, keys, find_family(keys), device)
        return load_model(config, device, place)
    from banyan.models.fallback.loader import load_with_transformers  # importing transformers takes seconds

    model = load_with_transformers(config, keys, device)
    logger.info("The model runs on transformers' code.%s", "" if model.capturable else " It cannot run in CUDA graphs.")
    return model
