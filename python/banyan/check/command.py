"""The report. Its lines come as they are found, and the first fault ends it with a StartupError."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from banyan.chat.model import ChatModel
from banyan.check.host_tier import describe_tier
from banyan.check.memory import CONTEXT_BYTES, RankMemory
from banyan.check.options import CheckOptions
from banyan.frontend.sampling_defaults import sampling_defaults
from banyan.hub.checkpoint import locate, read_json, read_model_config
from banyan.media.families import find_vision
from banyan.process.cards import check_card_count, visible_cards
from banyan.process.memory import GIB
from banyan.runner.device import choose_device
from banyan.runner.outline import check_weights_fit, has_exact_weights
from banyan.runner.outputs.processors import Processors
from banyan.settings import compatibility
from banyan.settings.config import Config
from banyan.text.tokenizer import Tokenizer

Line = tuple[str, str]  # a label, and what was found
TOKENIZER_FILES = ("tokenizer.json", "tekken.json", "vocab.*", "*.model")
CALL_SOURCES = {
    "template": "from the chat template",
    "flag": "from --tool-call-parser",
    "fallback": "since the chat template shows none",
}


def report(config: Config, options: CheckOptions) -> Iterator[Line]:
    compatibility.check_ranks(config)
    compatibility.check(config)
    Processors(config.chat.custom_logit_processors or ())
    keys = read_model_config(config.model)
    device = torch.device("cpu" if config.runner.device == "cpu" else "cuda")
    ranks = _native_ranks(config, device)
    if ranks:
        yield "Path", f"native, as {', '.join(keys['architectures'])}"
        weight_bytes = [rank.weights for rank in ranks]
    else:
        from banyan.models.fallback.loader import count_weight_bytes  # importing transformers takes seconds

        weight_bytes = [count_weight_bytes(config.model, keys, device)]
        yield "Path", "fallback, on transformers' code. A trial at the start may still refuse it, and sizes its KV."
    yield "Tool calls", _call_format(config)
    if ranks and ranks[0].loaded.why_text_only:
        yield "Images", f"none. {ranks[0].loaded.why_text_only}"
    yield "Weights", _describe_weights(config, weight_bytes, ranks)
    if device.type == "cpu":
        yield from _drafts(ranks)
        yield "Device", "the CPU, whose memory is not judged"
        return

    if ranks:
        yield (
            "Set aside",
            f"{_gib(max(rank.set_aside for rank in ranks))} on each card, for activations, tables and CUDA",
        )
    cards, card_bytes = _cards(config, options)
    yield "Cards", cards
    if card_bytes is not None:
        ranks = [rank.on_card(config, card_bytes) for rank in ranks]
    yield from _drafts(ranks)
    if card_bytes is None:
        if ranks:
            yield "KV", _describe_cost(ranks, options)
    elif ranks:
        if any(rank.gives_up_tower(config, card_bytes) for rank in ranks):
            ranks = [rank.without_tower(config, stage) for stage, rank in enumerate(ranks)]
            yield "Images", f"none. {ranks[0].loaded.why_text_only}"
        yield "KV", _describe_pool(config, ranks, card_bytes, options)
        yield "Host tier", describe_tier(config, ranks, card_bytes)
    else:
        check_weights_fit(config, max(weight_bytes), card_bytes - CONTEXT_BYTES)


def _native_ranks(config: Config, device: torch.device) -> list[RankMemory]:
    """One for each stage of the pipeline, and none for a model on transformers' code."""
    stages = [RankMemory.of(config, stage, device) for stage in range(config.parallel.pp_size)]
    return [rank for rank in stages if rank]


def _call_format(config: Config) -> str:
    """Also checks what the server's front would: the template, the parsers' names and the sampling defaults."""
    model = config.model
    sampling_defaults(config.chat, read_json(locate(model.model_path, model) / "generation_config.json"))
    folder = locate(model.tokenizer_path or model.model_path, model)
    if any(any(folder.glob(pattern)) for pattern in TOKENIZER_FILES):
        tokenizer = Tokenizer.load(model)
    else:  # the template can be read without a vocabulary
        empty = Tokenizer.load(replace(model, skip_tokenizer_init=True))
        tokenizer = replace(empty, settings=read_json(folder / "tokenizer_config.json"))
    findings = ChatModel(config.chat, tokenizer, tokenizer.backend.get_vocab_size()).findings
    if findings is None:
        return "unknown, since there is no chat template"
    return f"{findings.tool_call_parser or 'its own'} format, {CALL_SOURCES[findings.tool_call_source]}"


def _describe_weights(config: Config, weight_bytes: list[int], ranks: list[RankMemory]) -> str:
    text = f"{_gib(weight_bytes[0])} on each rank"
    if len(weight_bytes) > 1:
        text = ", ".join(f"{_gib(size)} on each rank of stage {stage}" for stage, size in enumerate(weight_bytes))
    if not has_exact_weights(config):
        text += ", counted without quantization"
    if ranks and not ranks[0].loaded.vision and find_vision(read_model_config(config.model)):
        text += ", without the vision tower"
    return text


def _drafts(ranks: list[RankMemory]) -> Iterator[Line]:
    if ranks:
        yield "Drafts", ranks[0].loaded.speculation.describe()


def _cards(config: Config, options: CheckOptions) -> tuple[str, int | None]:
    """What the line is judged against, and the memory of the smallest card."""
    sizes = config.parallel
    needed = f"{sizes.ranks * sizes.dp_size} needed"
    if options.card_memory is not None:
        return f"{needed}, of {options.card_memory:g} GiB each", int(options.card_memory * GIB)
    cards = visible_cards()
    if not cards:
        return f"{needed}. None is here, so memory is not judged: --card-memory names a size.", None
    check_card_count(config, len(cards))
    choose_device(config.runner)
    smallest = min(cards, key=lambda card: card.memory_bytes or 0)
    return f"{needed}, and this machine has {len(cards)}: {smallest.name}", smallest.memory_bytes


def _conversation_tokens(ranks: list[RankMemory], options: CheckOptions) -> int:
    return min(options.conversation_tokens, ranks[0].loaded.model.spec.context_length)


def _describe_cost(ranks: list[RankMemory], options: CheckOptions) -> str:
    tokens = _conversation_tokens(ranks, options)
    size = max(rank.conversation_pages(tokens) * rank.layout.page_bytes for rank in ranks)
    return f"{size / GIB:.2f} GiB on each card for a conversation of {tokens:,} tokens"


def _describe_pool(config: Config, ranks: list[RankMemory], card_bytes: int, options: CheckOptions) -> str:
    pools = [rank.pool(config, card_bytes) for rank in ranks]
    copies = config.parallel.attn_dp_size * config.parallel.dp_size  # each has a pool of its own
    tokens = min(pool.num_pages for pool in pools) * ranks[0].layout.page_size
    length = _conversation_tokens(ranks, options)
    conversations = min(pool.pool_pages // rank.conversation_pages(length) for rank, pool in zip(ranks, pools))
    pool_bytes = max(pool.pool_pages * rank.layout.page_bytes for rank, pool in zip(ranks, pools))
    longest = min(tokens, ranks[0].loaded.model.spec.context_length)
    return (
        f"{_gib(pool_bytes)} on each card: {copies * tokens:,} tokens, or {copies * conversations:,} conversations of "
        f"{length:,}. A request may have {longest:,}."
    )


def _gib(size: int) -> str:
    return f"{size / GIB:.1f} GiB"
