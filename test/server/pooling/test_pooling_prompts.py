"""Texts and pairs are framed and cut as transformers' tokenizers do it."""

import itertools

import pytest
import transformers

from banyan.frontend.pooling_prompts import PoolingPrompts
from banyan.protocol.capacity import Pooling
from banyan.settings.config import ModelConfig
from banyan.text.tokenizer import Tokenizer
from checkpoints import write_tokenizer
from pooled_checkpoints import write_word_pieces

TEXTS = ["x" * length for length in (1, 2, 4, 5, 6, 9, 30)] + ["a [SEP] </s> b"]


def write_roberta_tokenizer(folder):
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *"abxĠ[SEP]"]
    transformers.RobertaTokenizer({piece: i for i, piece in enumerate(pieces)}, []).save_pretrained(folder)


@pytest.mark.parametrize("write", [write_word_pieces, write_roberta_tokenizer, write_tokenizer])
@pytest.mark.parametrize("longest", [None, 12, 13])
def test_ids_and_segments_are_transformers(tmp_path, write, longest):
    write(tmp_path)
    reference = transformers.AutoTokenizer.from_pretrained(tmp_path)
    cut = {"truncation": longest is not None, "max_length": longest}
    prompts = PoolingPrompts(Tokenizer.load(ModelConfig(str(tmp_path))), Pooling("embed", 1, True), longest, 512)
    assert [ids for ids, _ in prompts.singles(["", *TEXTS])] == reference(["", *TEXTS], **cut).input_ids
    for query, document in itertools.product(["", *TEXTS], TEXTS):
        [(ids, second)] = prompts.pairs(query, [document])
        expected = reference([query], [document], return_token_type_ids=True, **cut)
        assert [ids] == expected.input_ids
        assert [[int(second is not None and i >= second) for i in range(len(ids))]] == expected.token_type_ids
