"""Ids of texts, with ranges of characters turned into ranges of tokens."""

from __future__ import annotations

import functools
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from hfcollate import engines
from hfcollate.jit import frozen, kernel
from hfcollate.ragged import Ragged, offsets_of
from hfcollate.tokenizer import TokenizerSnapshot

Located = tuple[list[int], list[tuple[int, int]]]  # ids, and each one's range of characters


def require_offsets(tok: TokenizerSnapshot, user: str) -> None:
    if tok.json is None:
        raise ValueError(
            f"{user} must know which characters each token stands for, and {tok.name} can't tell. Load a fast "
            "tokenizer, one with a tokenizer.json."
        )


def encode_with_bounds(
    tok: TokenizerSnapshot, texts: pa.Array, bounds: Ragged, typed: Mapping[int, list[str]] | None = None
) -> tuple[Ragged, Ragged]:
    """Bare ids, and `bounds` in tokens. A token that lies partly in a range belongs to it.

    Each row of `bounds` holds the start and end of each range in turn, in characters and in order. `typed` has
    some rows' texts as [text, control token, text, ...], where those tokens must stay text.
    """
    typed = typed or {}
    texts = texts.cast(pa.large_string())
    found = np.zeros(len(bounds.values), np.int64)
    proven = np.zeros(len(texts), bool)
    spellings = _spellings(tok) if len(texts) else None
    if spellings is None:
        ids = Ragged.from_lengths(np.zeros(0, tok.id_dtype), np.zeros(len(texts), np.int64))
    else:
        ids = engines.encode(tok, texts, tok.split_special_tokens)
        _, places, data = texts.buffers()
        text_offsets = np.frombuffer(places, np.int64, len(texts) + 1, 8 * texts.offset)
        arrays = [np.frombuffer(data or b"", np.uint8), text_offsets, ids.values, ids.offsets]
        arrays += [*spellings, bounds.values, bounds.offsets]
        _spell_out(*(frozen(array) for array in arrays), found, proven)
        proven[list(typed)] = False

    rest = np.flatnonzero(~proven)
    if rest.size:
        strings = texts.take(rest).to_pylist()
        redone, added = [], _added(tok)
        for row, text, located in zip(rest.tolist(), strings, _ask_tokenizer(tok, strings), strict=True):
            row_ids, ranges = _keeping_text(tok, typed[row]) if row in typed else located
            found[bounds.starts[row] : bounds.ends[row]] = _covering(text, row_ids, ranges, bounds[row], added)
            redone.append(row_ids)
        order = np.arange(len(texts))
        order[rest] = len(texts) + np.arange(len(rest))
        ids = Ragged.concatenate([ids, Ragged.from_lists(redone, tok.id_dtype)]).take(order)
    empty = 2 * np.flatnonzero(bounds.values[::2] == bounds.values[1::2])
    found[empty + 1] = found[empty]
    return ids, bounds.with_values(found)


@kernel
def _spell_out(
    text: np.ndarray,
    text_offsets: np.ndarray,
    ids: np.ndarray,
    id_offsets: np.ndarray,
    spellings: np.ndarray,
    spelling_offsets: np.ndarray,
    bounds: np.ndarray,
    bound_offsets: np.ndarray,
    found: np.ndarray,
    proven: np.ndarray,
) -> None:
    """A row is proven if its tokens spell its text byte for byte, which leaves no doubt about where each one lies."""
    for row in range(len(proven)):
        position, stop = text_offsets[row], text_offsets[row + 1]
        bound, characters, same = bound_offsets[row], 0, True
        for token in range(id_offsets[row], id_offsets[row + 1]):
            first, size = spelling_offsets[ids[token]], spelling_offsets[ids[token] + 1] - spelling_offsets[ids[token]]
            if size == 0 or position + size > stop:
                same = False
                break
            start = characters - (text[position] & 0xC0 == 0x80)  # it may start inside a character
            for byte in range(size):
                same &= text[position + byte] == spellings[first + byte]
                characters += text[position + byte] & 0xC0 != 0x80
            position += size
            while bound < bound_offsets[row + 1] and (
                start >= bounds[bound] if bound % 2 else characters > bounds[bound]
            ):
                found[bound] = token - id_offsets[row]
                bound += 1
        found[bound : bound_offsets[row + 1]] = id_offsets[row + 1] - id_offsets[row]
        proven[row] = same and position == stop


@functools.lru_cache(maxsize=4)
def _added(tok: TokenizerSnapshot) -> dict[int, str]:
    return {number: token.content for number, token in tok.backend().get_added_tokens_decoder().items()}


@functools.lru_cache(maxsize=4)
def _spellings(tok: TokenizerSnapshot) -> tuple[np.ndarray, np.ndarray] | None:
    """The bytes of each id of a byte-level vocabulary, as values and offsets. None for any other."""
    backend = tok.backend()
    if tok.pickled or backend.pre_tokenizer is None or b'"ByteLevel"' not in backend.pre_tokenizer.__getstate__():
        return None
    # Such a vocabulary writes a printable byte as itself, and the others as the characters from 256 up.
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    byte_of = np.concatenate([np.arange(256), np.setdiff1d(np.arange(256), printable)]).astype(np.uint8)
    tokens = [backend.id_to_token(number) or "" for number in range(tok.size)]
    for number, content in _added(tok).items():
        tokens[number] = content.encode().decode("latin-1")
    characters = np.frombuffer("".join(tokens).encode("utf-32-le"), np.uint32)
    return byte_of.take(characters, mode="clip"), offsets_of(np.fromiter(map(len, tokens), np.int64))


def _ask_tokenizer(tok: TokenizerSnapshot, texts: list[str]) -> Iterator[Located]:
    """Each text's `Located`, a few texts at a time: the tokenizer's results take some 100 bytes a token."""
    for start in range(0, len(texts), 256):
        some = texts[start : start + 256]
        if tok.pickled:
            found = tok.wrapper()(some, add_special_tokens=False, verbose=False).encodings
        else:
            found = tok.backend(tok.split_special_tokens).encode_batch(some, add_special_tokens=False)
        yield from ((encoding.ids, encoding.offsets) for encoding in found)


def _covering(
    text: str, ids: list[int], ranges: Sequence[tuple[int, int]], bounds: np.ndarray, added: Mapping[int, str]
) -> list[int]:
    found = []
    for start, end in bounds.reshape(-1, 2).tolist():
        first = bisect_right(ranges, start, key=lambda span: span[1])
        if first < len(ids) and ids[first] in added and ranges[first][0] < start:
            first += text[start : ranges[first][1]].isspace()  # a header's token that swallows the space after it
        found += [first, max(first, bisect_left(ranges, end, key=lambda span: span[0]))]
    return found


def _keeping_text(tok: TokenizerSnapshot, pieces: list[str]) -> Located:
    """The ids that `apply_chat_template` gives with `sanitize_control_tokens`: each piece is encoded apart."""
    ids: list[int] = []
    ranges: list[tuple[int, int]] = []
    position = 0
    # After a newline a piece gets no space put before it, as SentencePiece does at a text's start.
    (newline, _), *led = _ask_tokenizer(tok, ["\n", *("\n" + piece for piece in pieces[::2])])
    for index, piece in enumerate(pieces):
        if index % 2:
            new = _as_text(tok, piece, newline)
            spans = [(0, len(piece))] * len(new)
        elif index and led[index // 2][0][: len(newline)] == newline:
            new, spans = led[index // 2]
            new, spans = new[len(newline) :], [(max(start - 1, 0), end - 1) for start, end in spans[len(newline) :]]
        else:
            new, spans = next(_ask_tokenizer(tok, [piece]))
        ids += new
        ranges += [(position + start, position + end) for start, end in spans]
        position += len(piece)
    return ids, ranges


def _as_text(tok: TokenizerSnapshot, token: str, newline: list[int]) -> list[int]:
    backend = tok.backend()

    def encode(text: str) -> list[int]:
        text = backend.normalizer.normalize_str(text) if backend.normalizer else text
        words = [word for word, _ in backend.pre_tokenizer.pre_tokenize_str(text)] if backend.pre_tokenizer else [text]
        return [piece.id for word in words for piece in backend.model.tokenize(word)]

    ids = encode("\n" + token)
    ids = ids[len(newline) :] if ids[: len(newline)] == newline else encode(token)
    if len(token) > 1 and backend.token_to_id(token) in ids:  # a SentencePiece vocabulary has it as a piece too
        return _as_text(tok, token[:1], newline) + _as_text(tok, token[1:], newline)
    return ids
