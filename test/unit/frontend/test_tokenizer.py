import base64
import json
import random

import pytest
import tiktoken
import tokenizers

from banyan.hub.checkpoint import locate
from banyan.settings.config import ModelConfig, StartupError
from banyan.text.safe_cuts import find_cuts
from banyan.text.tokenizer import Tokenizer
from banyan.text.vocabulary import Vocabulary
from serving import SMOL
from tokenizer_kinds import KINDS, O200K_SPLIT, awkward_text, train, write_model

CLASSES = ["PreTrainedTokenizerFast", "GPT2Tokenizer", "Qwen2Tokenizer", "LlamaTokenizer", "LlamaTokenizerFast"]
# As tokenization_kimi.py has it in Moonshot's checkpoints.
KIMI_SPLIT = (
    r"[\p{Han}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def texts():
    rng = random.Random(1)
    return [awkward_text(rng, 30, multilingual=True) for _ in range(100)] + ["<|im_start|>user\nIn  1234<|im_end|>\n"]


def load(folder):
    return Tokenizer.load(ModelConfig(str(folder)))


def assert_ids_are_the_files(folder):
    ours, file = load(folder), tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    for text in texts():
        for special in True, False:
            assert ours.encode(text, special) == file.encode(text, add_special_tokens=special).ids, text


def test_real_tokenizer_gives_the_ids_of_its_file():
    assert_ids_are_the_files(locate(SMOL, ModelConfig(SMOL)))


@pytest.mark.parametrize("kind", KINDS)
def test_each_tokenizer_class_gives_the_ids_of_its_file(tmp_path, kind):
    described_otherwise = {str(train(kind).token_to_id("</s>")): {"content": "</s>", "rstrip": True, "special": True}}
    settings = {"legacy": False, "add_prefix_space": True, "pad_token": "the", "add_eos_token": True}
    for name in CLASSES:
        write_model(tmp_path, train(kind), tokenizer_class=name, added_tokens_decoder=described_otherwise, **settings)
        assert_ids_are_the_files(tmp_path)


@pytest.mark.parametrize("file_adds", [True, False])
@pytest.mark.parametrize("asked", [True, False])
def test_add_bos_token_overrules_the_file(tmp_path, file_adds, asked):
    backend = tokenizers.Tokenizer.from_str(train("llama3").to_str())
    if not file_adds:
        backend.post_processor = tokenizers.processors.ByteLevel()
    ours = load(write_model(tmp_path, backend, add_bos_token=asked))
    bare = backend.encode("the tide", add_special_tokens=False).ids
    assert ours.encode("the tide") == ([backend.token_to_id("<s>"), *bare] if asked else bare)
    assert ours.encode("the tide", add_special_tokens=False) == bare


def test_token_that_the_settings_number_past_the_files_end_is_added(tmp_path):
    size = train("gpt2").get_vocab_size()
    write_model(tmp_path, train("gpt2"), added_tokens_decoder={str(size): {"content": "<|image|>", "special": True}})
    assert load(tmp_path).encode("<|image|>", add_special_tokens=False) == [size]


def ranked_tokens():
    """Those of a trained byte-level vocabulary, in the order in which it learned them."""
    backend = train("o200k", multilingual=True)
    vocabulary = Vocabulary(backend)
    return [vocabulary[token_id] for token_id in range(backend.get_vocab_size(with_added_tokens=False))]


def assert_ids_are_tiktokens(ours, pattern, ranks, special):
    theirs = tiktoken.Encoding("test", pat_str=pattern, mergeable_ranks=ranks, special_tokens=special)
    cuts = find_cuts(ours.backend)
    for text in texts():
        expected = theirs.encode(text, allowed_special="all")
        assert ours.encode(text, add_special_tokens=False) == expected, text
        assert ours.backend.decode(expected, skip_special_tokens=False) == text
        starts = [0, *(cut.start() for cut in cuts.finditer(text))]
        pieces = [text[start:end] for start, end in zip(starts, [*starts[1:], None])]
        assert [i for piece in pieces for i in ours.encode(piece, add_special_tokens=False)] == expected, text


@pytest.mark.parametrize("lists_special_tokens", [True, False])
def test_tekken_alone_gives_the_ids_of_tiktoken(tmp_path, lists_special_tokens):
    tokens, special = ranked_tokens(), {"<unk>": 0, "<s>": 1, "</s>": 2, "[INST]": 3}
    config = {"pattern": O200K_SPLIT, "default_vocab_size": 30 + len(tokens) - 20, "default_num_special_tokens": 30}
    vocab = [{"rank": rank, "token_bytes": base64.b64encode(token).decode()} for rank, token in enumerate(tokens)]
    tekken = {"config": config, "vocab": vocab}
    if lists_special_tokens:
        tekken["special_tokens"] = [{"rank": rank, "token_str": name} for name, rank in special.items()]
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    ours = load(tmp_path)
    assert (ours.encode("[INST]"), ours.eos_token_ids) == ([1, 3], (2,))
    assert_ids_are_tiktokens(ours, O200K_SPLIT, {token: 30 + rank for rank, token in enumerate(tokens[:-20])}, special)


def test_tiktoken_model_alone_gives_the_ids_of_tiktoken(tmp_path):
    ranks = {token: rank for rank, token in enumerate(ranked_tokens())}
    special = {"<s>": len(ranks), "</s>": len(ranks) + 1, "<|im_end|>": len(ranks) + 255}
    lines = [f"{base64.b64encode(token).decode()} {rank}\r\n" for token, rank in ranks.items()]
    (tmp_path / "tiktoken.model").write_text("".join(lines), encoding="utf-8-sig")
    declared = {token_id: {"content": name, "special": True} for name, token_id in special.items()}
    settings = {"tokenizer_class": "TikTokenTokenizer", "eos_token": "</s>", "added_tokens_decoder": declared}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    ours = load(tmp_path)
    assert (ours.encode(""), ours.eos_token_ids) == ([], (special["</s>"],))
    assert_ids_are_tiktokens(ours, KIMI_SPLIT, ranks, special)


@pytest.mark.parametrize(
    ("name", "content"), [("tekken.json", "{}"), ("tiktoken.model", "IQ== 0\nIg"), ("tiktoken.model", "IQ== 0\n")]
)
def test_damaged_file_of_ranks_is_named(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    with pytest.raises(StartupError, match=f"{name} is not a tokenizer"):
        load(tmp_path)


def test_repeated_added_token_is_refused_since_it_would_shift_the_later_ids(tmp_path):
    lines = [f"{base64.b64encode(bytes([byte])).decode()} {byte}\n" for byte in range(256)]
    (tmp_path / "tiktoken.model").write_text("".join(lines))
    declared = {256: "<s>", 257: "<s>", 258: "</s>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": declared}))
    with pytest.raises(StartupError, match="empty or repeated"):
        load(tmp_path)


def test_eos_is_the_union_of_the_tokenizer_and_both_configs(tmp_path):
    write_model(tmp_path, train("gpt2"))
    (tmp_path / "config.json").write_text(json.dumps({"eos_token_id": 7}))
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [9, 7]}), encoding="utf-8-sig")
    assert Tokenizer.load(ModelConfig(str(tmp_path))).eos_token_ids == (7, 9, train("gpt2").token_to_id("</s>"))


def test_folder_without_a_tokenizer_names_the_flag(tmp_path):
    with pytest.raises(StartupError, match="--tokenizer-path"):
        Tokenizer.load(ModelConfig(str(tmp_path)))
