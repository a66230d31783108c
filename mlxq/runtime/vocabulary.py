"""The bytes that each token stands for, which need not be whole characters."""

import re

from mlxq import upstream

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level BPE writes printable bytes as themselves, and the rest in order from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


class Vocabulary:
    def __init__(self, tokenizer: upstream.TokenizerWrapper) -> None:
        self._tokenizer = tokenizer
        self._added = {token: text for text, token in tokenizer.get_added_vocab().items()}
        self._is_byte_level = isinstance(tokenizer.detokenizer, upstream.BPEStreamingDetokenizer)
        self.size = len(tokenizer)

    def bytes_of(self, token: int) -> bytes:
        """Empty for an id in the padding that some models have after their vocabulary."""
        if token in self._added:
            return str(self._added[token]).encode()
        piece = (self._tokenizer.convert_ids_to_tokens(token) if token < self.size else "") or ""
        if self._is_byte_level:
            return b"".join(bytes([_BYTE_OF[c]]) if c in _BYTE_OF else c.encode() for c in piece)
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return piece.replace("\u2581", " ").encode()
