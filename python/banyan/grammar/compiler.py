"""Builds llguidance grammars."""

from llguidance import LLTokenizer

from banyan.tokenizer import Tokenizer


def load_vocabulary(tokenizer: Tokenizer, vocab_size: int) -> LLTokenizer:
    """llguidance's view of the tokenizer, which takes up to a second to build. Masks cover at least `vocab_size`."""
    size = max(vocab_size, tokenizer.backend.get_vocab_size())
    return LLTokenizer(tokenizer.backend.to_str(), n_vocab=size, eos_token=list(tokenizer.eos_token_ids) or None)
