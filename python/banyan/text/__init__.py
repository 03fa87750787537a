"""Between text and token ids: the tokenizer, the vocabulary, and incremental decoding."""
