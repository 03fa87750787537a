"""Small tokenizers of each kind that checkpoints ship, trained on the spot, and awkward texts for them."""

import json
import random
from functools import cache

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

LLAMA3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_O200K_WORDS = [
    r"[^\r\n\p{L}\p{N}]?" + word + "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    for word in (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*")
]
O200K_SPLIT = "|".join([*_O200K_WORDS, r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"])
SPLITS = {"llama3": LLAMA3_SPLIT, "qwen2": LLAMA3_SPLIT.replace("{1,3}", ""), "o200k": O200K_SPLIT}
FRAGMENTS = [
    *("the", "The", "tide", "port", "it's", "'ll", "1", "2024", "{", '"a":', "}", ".", "...", "<", ">", "-"),
    *[" "] * 12,
    *("  ", "\n", "\n\n", "\t", "\r\n", "\u00a0", "é", "e\u0301", "\u0301", "雪", "🧭", "<s>", "</s>", "<eats>", "a b"),
]
KINDS = ["gpt2", "llama3", "qwen2", "o200k", "gemma", "sentencepiece", "prepending", "unsplit"]
OTHER_SCRIPTS = ["海", "が", "ア", "。", "，", "？", "<h1>", "x86", "Ab"]


def awkward_text(rng, fragments, multilingual=False):
    return "".join(rng.choices(FRAGMENTS + OTHER_SCRIPTS * 3 if multilingual else FRAGMENTS, k=fragments))


@cache
def train(kind, multilingual=False):
    backend = Tokenizer(models.BPE(byte_fallback=True))
    is_spm = kind in ("sentencepiece", "prepending", "gemma")
    if is_spm:
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
        backend.decoder = decoders.Sequence(steps)
        backend.pre_tokenizer = pre.Metaspace(prepend_scheme="first")
    else:
        backend.decoder = decoders.ByteLevel()
        as_bytes = pre.ByteLevel(add_prefix_space=False, use_regex=kind == "gpt2")
        backend.pre_tokenizer = as_bytes
        if kind in SPLITS:
            backend.pre_tokenizer = pre.Sequence([pre.Split(Regex(SPLITS[kind]), "isolated"), as_bytes])
        backend.normalizer = normalizers.NFC() if kind == "qwen2" else None
    rng = random.Random(0)
    texts = [awkward_text(rng, 50, multilingual).replace("🧭", "").replace("雪", "") for _ in range(200)]
    alphabet = [] if is_spm else pre.ByteLevel.alphabet()
    if kind == "gemma":
        alphabet = list("0123456789，。、；：！？")
    backend.train_from_iterator(
        texts, trainers.BpeTrainer(vocab_size=500, initial_alphabet=alphabet, show_progress=False)
    )
    if is_spm:
        spec = json.loads(backend.to_str())
        size = len(spec["model"]["vocab"])
        spec["model"]["vocab"] |= {f"<0x{byte:02X}>": size + byte for byte in range(256)}
        backend = Tokenizer.from_str(json.dumps(spec))
        backend.pre_tokenizer = pre.Metaspace(prepend_scheme="first", split=False)
    if kind == "prepending":
        backend.pre_tokenizer = None
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    if kind == "gemma":
        backend.normalizer = normalizers.Replace(" ", "▁")
        backend.pre_tokenizer = pre.Split(" ", "merged_with_previous")
        backend.decoder = decoders.Sequence(steps[:-1])
    if multilingual:
        backend.add_tokens(["<h1>", "ア？"])
    backend.add_special_tokens(["<s>", "</s>", AddedToken("<eats>", lstrip=True, rstrip=kind == "qwen2")])
    backend.add_tokens([AddedToken("a b", normalized=False)])
    backend.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", backend.token_to_id("<s>"))]
    )
    return backend


def write_model(folder, backend, model_type="llama", **settings):
    """All of a checkpoint but its weights."""
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"} | settings))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type, "vocab_size": backend.get_vocab_size()}))
    return folder


def write_agent_model(folder, chat_template):
    """A model whose tokenizer has tokens for reasoning and for tool calls."""
    backend = Tokenizer.from_str(train("gpt2").to_str())
    backend.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    return write_model(folder, backend, chat_template=chat_template)
