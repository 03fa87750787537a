"""Reads a draft head in any of the published layouts, and refuses one that does not fit its target."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import msgspec

from banyan.hub.checkpoint import locate, read_json, read_model_config
from banyan.models.families.family import Keys
from banyan.models.families.llama import LLAMA
from banyan.models.families.settings import Count, convert
from banyan.models.interface import Model
from banyan.models.options import allocating
from banyan.models.spec import TransformerSpec
from banyan.models.transformer import Transformer
from banyan.settings import compatibility
from banyan.settings.config import Config, ModelConfig, StartupError
from banyan.speculative.assistant_files import is_assistant, load_assistant
from banyan.speculative.draft_head import DraftHead
from banyan.speculative.eagle_head import LAYER, EagleHead, EagleSpec
from banyan.speculative.mtp import load_mtp_head
from banyan.weights.files import Stored
from banyan.weights.model_weights import Weights
from banyan.weights.names import NameRule

logger = logging.getLogger(__name__)

EAGLE3_WEIGHTS = NameRule(r"^model\.", ""), NameRule(r"^midlayer", LAYER), NameRule(r"\.rotary_emb\.|^t2d$", None)
EAGLE_WEIGHTS = *EAGLE3_WEIGHTS, NameRule(r"^(embed_tokens|lm_head)\.weight$", None)  # copies of the target's


class EagleKeys(msgspec.Struct, frozen=True):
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


def names_assistant(config: Config) -> bool:
    """Gemma 4's assistant is known by its config.json, since the peers take it under several algorithms, or none."""
    algorithm = config.speculation.speculative_algorithm
    if algorithm in ("NONE", "NGRAM") or not compatibility.HEAD_FOLDER.is_flagged(config):
        return False
    try:
        with _opened(config) as (_, keys):
            return is_assistant(keys)
    except StartupError as error:
        if algorithm is not None:
            raise
        logger.warning("%s It is left out, since no --speculative-algorithm asks for it.", error)
        return False


def load_head(config: Config, target: Model) -> DraftHead:
    assert isinstance(target, Transformer), "the compatibility table refuses a head on transformers' code"
    algorithm = config.speculation.speculative_algorithm
    if compatibility.NEXTN.is_flagged(config):
        return load_mtp_head(config.model, target)
    if not config.speculation.speculative_draft_model_path:
        advice = "`banyan train-draft` makes a head."
        if algorithm == "FROZEN_KV_MTP":
            advice = "Give it the model's assistant."
        elif target.spec.draft_layer:
            advice = "For the model's own draft layer, use NEXTN."
        raise StartupError(f"{algorithm} needs --speculative-draft-model-path. {advice}")
    with _opened(config) as (files, keys):
        if algorithm in ("EAGLE", "EAGLE3"):
            return _load_eagle(files, keys, target, is_eagle3=algorithm == "EAGLE3")
        return load_assistant(files, keys, target, read_model_config(config.model))


@contextmanager
def _opened(config: Config) -> Iterator[tuple[ModelConfig, Keys]]:
    """Where the head's files are, and its config.json. An error meanwhile is said to be the head's."""
    source = config.speculation.speculative_draft_model_path
    assert source is not None
    # The target's revision and quantization are not the head's.
    load_format: Any = "dummy" if config.model.load_format == "dummy" else "auto"
    files = ModelConfig(source, download_dir=config.model.download_dir, load_format=load_format)
    try:
        keys = read_json(locate(source, files) / "config.json")
        if not keys:
            raise StartupError("It has no config.json.")
        yield files, keys
    except StartupError as error:
        raise StartupError(f"The draft head {source} cannot be used. {error}") from error


def _load_eagle(files: ModelConfig, keys: Keys, target: Transformer, is_eagle3: bool) -> EagleHead:
    device = target.embedding.device
    rules = EAGLE3_WEIGHTS if is_eagle3 else EAGLE_WEIGHTS
    weights = Weights(files, keys, rules, target.dtype, device, target.spec.context_length)
    is_random = files.load_format == "dummy"
    if not is_random and is_eagle3 != weights.is_stored(f"{LAYER}.hidden_norm.weight"):
        raise StartupError(f"It is for --speculative-algorithm {'EAGLE' if is_eagle3 else 'EAGLE3'}.")
    offsets = weights.sources.pop("d2t", None)
    with allocating(target.dtype, device):
        head = EagleHead(_spec(keys, weights, target.spec, is_eagle3), target, weights)
        weights.load()
    if not is_random:
        _map_vocabulary(head, offsets if isinstance(offsets, Stored) else None)
    return head


def _map_vocabulary(head: EagleHead, offsets: Stored | None) -> None:
    """A head may have logits for only some tokens. Its d2t then has the offset from each column to its token id."""
    vocab_size = head.target.spec.vocab_size
    if offsets and offsets.shape == head.vocabulary.shape and offsets.type_name in ("I32", "I64"):
        head.vocabulary += offsets.load().to(head.vocabulary)
    elif offsets or len(head.vocabulary) != vocab_size:
        raise StartupError(f"Its {len(head.vocabulary):,} logits need a d2t of as many integers.")
    if not 0 <= head.vocabulary.min() <= head.vocabulary.max() < vocab_size:
        raise StartupError(f"Its d2t leads outside the model's {vocab_size:,} tokens.")


def _spec(keys: Keys, weights: Weights, target: TransformerSpec, is_eagle3: bool) -> EagleSpec:
    own = convert(keys | (keys.get("eagle_config") or {}), EagleKeys, "draft head's settings")
    decoder = LLAMA.spec(keys.get("transformer_layer_config") or keys)
    is_speculators = own.speculators_model_type is not None
    fuses_taps = is_eagle3 and own.use_aux_hidden_state
    own_embedding = weights.is_stored("embed_tokens.weight")
    taps = _taps(own, len(target.layers)) if fuses_taps else (len(target.layers),)
    target_hidden_size = own.target_hidden_size if fuses_taps and own_embedding else None
    _check_fit(decoder, target, target_hidden_size or decoder.hidden_size, taps)

    [(_, mlp)] = decoder.layers
    spec = EagleSpec(
        attention=decoder.attentions[0],
        mlp=mlp,
        hidden_size=decoder.hidden_size,
        norm_eps=decoder.norm_eps,
        taps=taps,
        fc_bias=weights.is_stored("fc.bias"),
    )
    if not is_eagle3:
        return spec
    return replace(
        spec,
        is_eagle3=True,
        vocab_size=own.draft_vocab_size or decoder.vocab_size,
        own_embedding=own_embedding,
        fuses_taps=fuses_taps,
        norm_before_fc=own.norm_before_fc,
        fc_norm=own.fc_norm,
        norm_before_residual=is_speculators if own.norm_before_residual is None else own.norm_before_residual,
        norm_output=own.norm_output,
    )


def _taps(own: EagleKeys, num_layers: int) -> tuple[int, ...]:
    if not own.eagle_aux_hidden_state_layer_ids:
        return default_taps(num_layers)
    # The speculators format names the layers whose input is read, and the others those whose output is.
    shift = 1 if own.speculators_model_type is None else 0
    return tuple(index + shift for index in own.eagle_aux_hidden_state_layer_ids)


def _check_fit(head: TransformerSpec, target: TransformerSpec, target_hidden_size: int, taps: tuple[int, ...]) -> None:
    sizes = {
        "hidden size": (target_hidden_size, target.hidden_size),
        "vocabulary size": (head.vocab_size, target.vocab_size),
    }
    faults = [
        f"It is for a {name} of {expected:,}, and the model's is {actual:,}."
        for name, (expected, actual) in sizes.items()
        if expected != actual
    ]
    if len(head.layers) != 1:
        faults.append(f"It has {len(head.layers)} layers, and only heads of one are supported.")
    if not all(0 <= tap <= len(target.layers) for tap in taps):
        faults.append(f"It reads the input of layers {list(taps)}, and the model has {len(target.layers)}.")
    if faults:
        raise StartupError(" ".join(faults))
