"""The regular expressions that GPT-2, Llama 3 and Qwen split text with, written out as loops."""

from typing import Any

import numpy as np
import tokenizers

from hfcollate.engines.characters import CharacterClasses
from hfcollate.engines.chunk import Chunk, Splitter
from hfcollate.engines.primitives import (
    MARK,
    character_at,
    helper,
    is_inside_character,
    load8,
    loop,
    put,
    wide,
    zero_bytes,
)

GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN = LLAMA3.replace("{1,3}", "")
PATTERNS = {GPT2: 0, LLAMA3: 3, QWEN: 1}  # the most digits in a word

_LETTER, _NUMBER, _SPACE, _OTHER = 1, 2, 3, 4
_APOSTROPHE, _BLANK, _CR, _LF = b"' \r\n"
_S, _T, _M, _D = b"stmd"
_RE, _VE, _LL, _LONG_S = (int.from_bytes(ending.encode(), "little") for ending in ("re", "ve", "ll", "ſ"))
_EVERY_BYTE, _AFTER_FIRST = np.uint64(2**64 - 1), np.uint64(2**64 - 256)


class PatternSplitter(Splitter):
    def __init__(self, pattern: str) -> None:
        self.digits = PATTERNS[pattern]
        filters: dict[int, Any] = {
            kind: tokenizers.normalizers.Replace(tokenizers.Regex(f"[^{members}]+"), "")
            for kind, members in ((_LETTER, r"\p{L}"), (_NUMBER, r"\p{N}"), (_SPACE, r"\s"))
        }

        def classify(characters: str) -> list[int]:
            kinds = {each: kind for kind, keep in filters.items() for each in keep.normalize_str(characters)}
            return [kinds.get(each, _OTHER) for each in characters]

        self.classes = CharacterClasses(classify)

    def __call__(self, chunk: Chunk) -> Chunk:
        out, classes = chunk.room_for_spans(), self.classes.of_bytes(chunk.text)
        if self.digits:
            count = _split_like_llama3(chunk.text, chunk.spans, classes, self.digits, out)
        else:
            count = _split_like_gpt2(chunk.text, chunk.spans, classes, out)
        return chunk._replace(spans=out[:count], continues=False)

    def always_splits(self, before: str, after: str) -> bool:
        first, second = self.classes.of_characters(before + after)
        return bool(first in (_LETTER, _NUMBER) and second != first)


@helper
def _run_end(classes: np.ndarray, at: int, end: int, skip: bool) -> int:
    """Where the run of one class ends that starts at `at`, or with `skip` one byte later."""
    changes = (load8(classes, at) ^ load8(classes, at + 1)) & (_AFTER_FIRST if skip else _EVERY_BYTE)
    while changes == 0 and at + 8 < end:
        at += 8
        changes = load8(classes, at) ^ load8(classes, at + 1)
    return min(at + 1 + zero_bytes(changes), end)


@helper
def _contraction_end(text: np.ndarray, at: int, end: int, any_case: bool) -> int:
    """Where 's, 't, 're, 've, 'm, 'll or 'd ends, after the apostrophe at `at`; else `at`."""
    typed = wide(load8(text, at + 1)) & 0xFFFF
    two = typed | 0x2020 if any_case else typed
    one = two & 0xFF
    if at + 2 <= end and (one == _S) | (one == _T) | (one == _M) | (one == _D):
        return at + 2
    if at + 3 <= end and (two == _RE) | (two == _VE) | (two == _LL) | (any_case & (typed == _LONG_S)):
        return at + 3
    return at


@helper
def _spaces_end(text: np.ndarray, at: int, stop: int, end: int) -> int:
    r"""`\s+(?!\S)|\s+` on the spaces from `at` to `stop`: the last is left for the word that follows."""
    last = stop - 1
    while is_inside_character(text, last):
        last -= 1
    return last if stop < end and last > at else stop


@helper
def _is_newline(text: np.ndarray, at: int) -> bool:
    return (text[np.uint64(at)] == _LF) | (text[np.uint64(at)] == _CR)


@loop
def _split_like_gpt2(text: np.ndarray, spans: np.ndarray, classes: np.ndarray, out: np.ndarray) -> int:
    count = 0
    for index in range(len(spans)):
        at, end = wide(spans[index, 0]), wide(spans[index, 1])
        if end == MARK:
            count = put(out, count, at, end)
            continue
        while at < end:
            byte = text[np.uint64(at)]
            stop = _contraction_end(text, at, end, False) if byte == _APOSTROPHE else at
            if stop == at:
                stop = _run_end(classes, at, end, byte == _BLANK)
                if classes[np.uint64(stop - 1)] == _SPACE:
                    stop = _spaces_end(text, at, stop, end)
            count = put(out, count, at, stop)
            at = stop
    return count


@loop
def _split_like_llama3(text: np.ndarray, spans: np.ndarray, classes: np.ndarray, digits: int, out: np.ndarray) -> int:
    count = 0
    for index in range(len(spans)):
        at, end = wide(spans[index, 0]), wide(spans[index, 1])
        if end == MARK:
            count = put(out, count, at, end)
            continue
        while at < end:
            byte, kind, second = text[np.uint64(at)], classes[np.uint64(at)], character_at(text, at)[1]
            following = classes[np.uint64(second)] if second < end else 0
            stop = _contraction_end(text, at, end, True) if byte == _APOSTROPHE else at
            if stop > at:
                pass
            elif kind == _NUMBER:
                for _ in range(digits):
                    if stop < end and classes[stop] == _NUMBER:
                        stop = character_at(text, stop)[1]
            elif (kind == _LETTER) | ((following == _LETTER) & (not _is_newline(text, at))):
                stop = _run_end(classes, at if kind == _LETTER else second, end, False)
            elif kind == _OTHER or (byte == _BLANK and following == _OTHER):
                stop = _run_end(classes, at, end, byte == _BLANK)
                while stop < end and _is_newline(text, stop):
                    stop += 1
            else:
                stop = spaces = _run_end(classes, at, end, False)
                while stop > at and not _is_newline(text, stop - 1):
                    stop -= 1
                if stop == at:
                    stop = _spaces_end(text, at, spaces, end)
            count = put(out, count, at, stop)
            at = stop
    return count
