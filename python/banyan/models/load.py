"""The one loader. It builds a checkpoint's model from its family's blocks, or hands it to transformers' code."""

import logging
import re
from dataclasses import replace

import torch

from banyan.distributed.groups import ALONE, ParallelContext
from banyan.hub.checkpoint import find_architecture, read_model_config
from banyan.layers.mixers.attention import AttentionSpec
from banyan.models.families import ENCODER_DECODERS, find_family, has_family
from banyan.models.families.family import Keys
from banyan.models.interface import Model
from banyan.models.options import allocating, choose_dtype
from banyan.models.pooling.choice import find_pooling_family, pooling_rules, pools, read_pooling
from banyan.models.pooling.head import PoolingHead
from banyan.models.pooling.sentence_files import dense_tensors
from banyan.models.spec import LmHeadSpec, TransformerSpec
from banyan.models.transformer import Transformer
from banyan.settings import compatibility
from banyan.settings.config import Config, ModelConfig
from banyan.weights.model_weights import Weights
from banyan.weights.names import NameRule, WeightMap

logger = logging.getLogger(__name__)


def open_model(config: ModelConfig, device: torch.device, parallel: ParallelContext = ALONE) -> Model:
    keys = read_model_config(config)
    if runs_natively(config, keys):
        return load_model(config, device, parallel)
    from banyan.models.fallback.loader import load_with_transformers  # importing transformers takes seconds

    model = load_with_transformers(config, keys, device)
    logger.info("The model runs on transformers' code.%s", "" if model.capturable else " It cannot run in CUDA graphs.")
    return model


def runs_natively(config: ModelConfig, keys: Keys) -> bool:
    if config.model_impl == "native" or pools(config) or find_architecture(keys, ENCODER_DECODERS) is not None:
        return True
    is_named = isinstance(keys.get("architectures"), list)  # if not, find_family words the error
    return config.model_impl == "auto" and (has_family(keys) or not is_named)


def load_model(config: ModelConfig, device: torch.device, parallel: ParallelContext = ALONE) -> Transformer:
    """Refuses a checkpoint that does not fit its config.json exactly."""
    keys = read_model_config(config)
    is_pooled = pools(config)
    family = find_pooling_family(config, keys) if is_pooled else find_family(keys)
    spec = family.spec(keys)
    compatibility.check(Config(config, parallel=parallel.sizes), *spec.traits)
    pooling = read_pooling(config, keys, spec) if is_pooled else None
    spec = family.with_context(spec, config.context_length)
    dtype = choose_dtype(config.dtype, {"torch_dtype": family.default_dtype} | keys, device)

    rules = (*family.weight_map, *_unused_weights(spec))
    if pooling:
        rules = pooling_rules(rules, pooling, spec)
    weights = Weights(config, keys, rules, dtype, device, spec.context_length, parallel)
    if pooling:
        spec = replace(spec, head=LmHeadSpec(tied=True))  # which takes no memory
        if pooling.about.task == "embed" and config.load_format != "dummy":
            weights.sources |= dense_tensors(config, pooling.head)
    else:
        spec = family.with_checkpoint(spec, weights, config)

    with allocating(dtype, device):
        model = Transformer(spec, weights)
        if pooling:
            model.pooling = PoolingHead(pooling, spec.hidden_size, weights)
        weights.load()
    return model


def _unused_weights(spec: TransformerSpec) -> WeightMap:
    """Checkpoints may hold MTP layers, and the K and V projections of layers that share another's KV."""
    prefixes = spec.draft_layer.prefixes if spec.draft_layer else []
    for index, layer in enumerate(spec.layers):
        for block in layer:
            if isinstance(block.mixer, AttentionSpec) and block.mixer.kv_source:
                prefixes += [f"{spec.layer_name(index)}.{block.name}.{kind}_" for kind in "kv"]
    if not prefixes:
        return ()
    return (NameRule(f"^({'|'.join(map(re.escape, prefixes))})", None),)
