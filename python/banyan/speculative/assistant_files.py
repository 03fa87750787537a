"""Reads Gemma 4's assistant, ties its blocks to the target's caches, and refuses one that does not fit its target."""

from dataclasses import replace

import msgspec

from banyan.distributed.groups import ParallelContext
from banyan.layers.block import LayerSpec
from banyan.layers.mixers.attention import AttentionSpec, KVSource
from banyan.models.embedding import EMBEDDING
from banyan.models.families import find_family
from banyan.models.families.family import Keys
from banyan.models.families.gemma4 import GEMMA4, Gemma4Family
from banyan.models.families.settings import Count, LayerType, convert
from banyan.models.options import allocating
from banyan.models.spec import LmHeadSpec, TransformerSpec
from banyan.models.transformer import HEAD, Transformer
from banyan.settings.config import ModelConfig, ParallelConfig, StartupError
from banyan.speculative.assistant import AssistantHead, AssistantSpec, ClusteredLogits, ClusterSpec
from banyan.weights.files import Stored
from banyan.weights.model_weights import Weights
from banyan.weights.names import LLAMA_WEIGHTS

MODEL_TYPES = "gemma4_assistant", "gemma4_unified_assistant"
TOKEN_ORDER = "masked_embedding.token_ordering"


class AssistantKeys(msgspec.Struct, frozen=True):
    """The keys that an assistant's config.json has beside its text_config."""

    backbone_hidden_size: Count = 1536
    use_ordered_embeddings: bool = False
    num_centroids: Count = 2048
    centroid_intermediate_top_k: Count = 32


def is_assistant(keys: Keys) -> bool:
    return keys.get("model_type") in MODEL_TYPES


def load_assistant(files: ModelConfig, keys: Keys, target: Transformer, target_keys: Keys) -> AssistantHead:
    if not is_assistant(keys):
        raise StartupError(
            "It is not Gemma 4's assistant. An EAGLE head needs --speculative-algorithm EAGLE or EAGLE3, "
            "and the model's own draft layer needs no path."
        )
    if not isinstance(find_family(target_keys), Gemma4Family):
        raise StartupError("It is Gemma 4's assistant, and the model is not a Gemma 4.")
    spec = _spec(keys, target.spec, target_keys)
    device = target.embedding.device
    ranks = _attention_ranks(target.parameters.parallel)
    weights = Weights(files, keys, LLAMA_WEIGHTS, target.dtype, device, target.spec.context_length, ranks)
    weights.rope_tables = target.parameters.rope_tables  # a long context makes them larger than the assistant
    if output := weights.sources.pop(f"{HEAD}.weight", None):  # its embedding serves only as the output matrix
        weights.sources[f"{EMBEDDING}.weight"] = output
    token_order = weights.sources.pop(TOKEN_ORDER, None)
    with allocating(target.dtype, device):
        head = AssistantHead(spec, target, weights)
        weights.load()
    if head.clusters and files.load_format != "dummy":
        _fill_clusters(head.clusters, token_order if isinstance(token_order, Stored) else None)
    return head


def _attention_ranks(parallel: ParallelContext) -> ParallelContext:
    """The assistant is split over the ranks that split the target's KV heads, since only those draft together."""
    ranks = parallel.attention
    return ParallelContext(ParallelConfig(tp_size=ranks.size), tensor=ranks, attention=ranks)


def _fill_clusters(clusters: ClusteredLogits, token_order: Stored | None) -> None:
    vocab_size = clusters.members.numel()
    if token_order is None or token_order.shape != (vocab_size,) or token_order.type_name not in ("I32", "I64"):
        raise StartupError(f"With use_ordered_embeddings, it needs a {TOKEN_ORDER} of {vocab_size:,} integers.")
    tokens = token_order.load()
    if not 0 <= tokens.min() <= tokens.max() < vocab_size:
        raise StartupError(f"Its {TOKEN_ORDER} leads outside the model's {vocab_size:,} tokens.")
    clusters.members.view(-1).copy_(tokens)


def _spec(keys: Keys, target: TransformerSpec, target_keys: Keys) -> AssistantSpec:
    own = convert(keys, AssistantKeys, "assistant's settings")
    # The family would look for shared KV among the assistant's own layers.
    keys = keys | {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}
    decoder = GEMMA4.spec(keys)
    _check_size("hidden size", own.backbone_hidden_size, target.hidden_size)
    _check_size("vocabulary size", decoder.vocab_size, target.vocab_size)

    # A block reads the KV of the target's last layer of its type.
    last_layers = {layer_type: index for index, layer_type in enumerate(_layer_types(target_keys))}
    layers = []
    for layer, layer_type in zip(decoder.layers, _layer_types(keys)):
        if layer_type not in last_layers:
            raise StartupError(f"It reads the KV of a {layer_type} layer, and the model has none.")
        layers.append(_reading(layer, target, last_layers[layer_type]))
    decoder = replace(decoder, layers=tuple(layers), head=LmHeadSpec(tied=True), context_length=target.context_length)
    return AssistantSpec(decoder, _clusters(own, decoder.vocab_size))


def _layer_types(config: Keys) -> list[LayerType]:
    keys = GEMMA4.read_keys(config)
    return [GEMMA4.layer_type(keys, index) for index in range(keys.common.num_hidden_layers)]


def _reading(layer: LayerSpec, target: TransformerSpec, index: int) -> LayerSpec:
    """The layer, on the KV that the target's layer `index` reads. It takes that window, as older pages are freed."""
    block, *later_blocks = layer
    theirs = target.attentions[index]
    assert isinstance(block.mixer, AttentionSpec)
    _check_size("KV head count", block.mixer.kv_heads, theirs.kv_heads)
    _check_size("head size", block.mixer.head_dim, theirs.head_dim)
    source = theirs.kv_source or KVSource(target.caches_before(index), f"{target.layer_name(index)}.{block.name}")
    attention = replace(block.mixer, kv_source=source, window=theirs.window)
    return replace(block, mixer=attention), *later_blocks


def _clusters(own: AssistantKeys, vocab_size: int) -> ClusterSpec | None:
    if not own.use_ordered_embeddings:
        return None
    if vocab_size % own.num_centroids or own.centroid_intermediate_top_k > own.num_centroids:
        raise StartupError(
            f"Its num_centroids is {own.num_centroids:,}. That must divide the {vocab_size:,} tokens, "
            f"and be at least centroid_intermediate_top_k ({own.centroid_intermediate_top_k:,})."
        )
    return ClusterSpec(own.num_centroids, own.centroid_intermediate_top_k)


def _check_size(name: str, expected: int, actual: int) -> None:
    if expected != actual:
        raise StartupError(f"It is for a {name} of {expected:,}, and the model's is {actual:,}.")
