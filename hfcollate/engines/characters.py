"""Classes of characters, learnt from `tokenizers` as they turn up, so that its Unicode tables decide."""

from collections.abc import Callable, Sequence

import numpy as np

from hfcollate.engines.primitives import character_at, load8, loop, padded

_HIGH_BITS = np.uint64(0x8080808080808080)
_ASCII = "".join(map(chr, range(128)))


class CharacterClasses:
    """`classify` gives a class from 1 to 255 for each character of a string.

    Threads share the table without a lock: at worst two of them write the same class.
    """

    def __init__(self, classify: Callable[[str], Sequence[int]]) -> None:
        self._classify = classify
        self._table = np.zeros(0x110000, np.uint8)
        self._table[:128] = classify(_ASCII)

    def of_bytes(self, text: np.ndarray) -> np.ndarray:
        """For each byte of UTF-8, the class of its character."""
        classes, unknown = padded(len(text)), np.empty(len(text) // 2 + 1, np.int32)
        while count := _look_up(text, self._table, classes, unknown):
            self._learn(unknown[:count])
        return classes

    def of_characters(self, text: str) -> np.ndarray:
        codes = np.frombuffer(text.encode("utf-32-le"), np.uint32)
        self._learn(codes[self._table[codes] == 0])
        return self._table[codes]

    def _learn(self, codes: np.ndarray) -> None:
        if new := list(set(codes.tolist())):
            self._table[new] = self._classify("".join(map(chr, new)))


@loop
def _look_up(text: np.ndarray, table: np.ndarray, classes: np.ndarray, unknown: np.ndarray) -> int:
    at = count = 0
    while at < len(text):
        if load8(text, at) & _HIGH_BITS == 0:
            for index in range(8):
                classes[np.uint64(at + index)] = table[text[np.uint64(at + index)]]
            at += 8
        else:
            code, end = character_at(text, at)
            found = table[code]
            for index in range(4):
                classes[np.uint64(at + index)] = found
            if found == 0:
                unknown[count] = code
                count += 1
            at = end
    return count
