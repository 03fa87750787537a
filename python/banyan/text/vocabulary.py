"""The bytes that each token stands for. Text is their concatenation, so it never depends on how tokens are grouped."""

import re

import tokenizers

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def byte_level_alphabet() -> dict[str, int]:
    """Byte-level vocabularies spell a printable byte as itself, and the others as U+0100 onwards."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}


class Vocabulary(dict[int, bytes]):
    """Token id -> its bytes in the middle of a text, filled on first use. An id with no token has none."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        decoder = str(backend.decoder)
        self._alphabet = byte_level_alphabet() if "ByteLevel" in decoder else None
        self._has_byte_tokens = "ByteFallback" in decoder
        self.special_ids = frozenset(i for i, token in backend.get_added_tokens_decoder().items() if token.special)

    def __missing__(self, token_id: int) -> bytes:
        spelling = self._spell(token_id)
        self[token_id] = spelling
        return spelling

    def _spell(self, token_id: int) -> bytes:
        token = self._backend.id_to_token(token_id)
        if token is None:
            return b""
        if self._alphabet is not None:
            is_mapped = all(character in self._alphabet for character in token)
            return bytes(self._alphabet[character] for character in token) if is_mapped else token.encode()
        if self._has_byte_tokens and (byte := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(byte[1])
        # Decoders treat a text's first token specially, so the token is decoded behind another.
        decoder = self._backend.decoder
        return (decoder.decode(["a", token])[1:] if decoder else " " + token).encode()

    def opening(self, token_id: int) -> bytes:
        """The token's bytes at the very start of a text, where some tokenizers drop a space."""
        spelling = self[token_id]
        alone = self._backend.decode([token_id], skip_special_tokens=False)
        return spelling.removeprefix(b" ") if self.text(token_id) == " " + alone else spelling

    def text(self, token_id: int) -> str:
        """For display: a part of a character shows as U+FFFD."""
        return self[token_id].decode(errors="replace")
