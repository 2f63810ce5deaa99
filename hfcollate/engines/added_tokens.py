"""Takes added tokens out of the text: the leftmost first, and the longest of those that start there."""

from typing import Any

import numpy as np

from hfcollate.engines.chunk import Chunk, Rewriter
from hfcollate.engines.definition import require
from hfcollate.engines.primitives import (
    MARK,
    character_at,
    find_pair,
    is_white_space,
    load8,
    loop,
    put,
    wide,
)
from hfcollate.engines.trie import Trie

_LSTRIP, _RSTRIP, _STAYS_TEXT = 1, 2, 4


class AddedTokens(Rewriter):
    """`patterns` are the tokens as this stage will see them. A cut must keep `wide_berth` from any, if set."""

    def __init__(
        self, tokens: list[dict[str, Any]], patterns: list[str], split_special_tokens: bool, wide_berth: bool
    ) -> None:
        require(not any(token["single_word"] for token in tokens), "single_word tokens")
        require(all(patterns) and len(set(patterns)) == len(patterns), "added tokens that normalize alike")
        overlap = any(token["rstrip"] for token in tokens) and any(text[0].isspace() for text in patterns)
        require(not overlap, "a token that strips the spaces that another begins with")
        self.patterns, self.wide_berth = patterns, wide_berth
        self.reach = max(map(len, patterns))
        self.trie = Trie(patterns, np.arange(len(patterns)))
        self.tokens = np.array([(token["id"], _flags(token, split_special_tokens)) for token in tokens])
        self.openings = np.zeros((256, 256), np.bool_)  # by a token's second byte and its first
        for first, *rest in (text.encode()[:2] for text in patterns):
            self.openings[rest or slice(None), first] = True

    def __call__(self, chunk: Chunk) -> Chunk:
        out = chunk.room_for_spans()
        tables = self.openings.reshape(-1), self.trie.edges, self.trie.ids, self.tokens
        return chunk._replace(spans=out[: _extract(chunk.text, chunk.spans, *tables, out)])

    def around_cut(self, left: str, right: str) -> tuple[str, str] | None:
        if min(len(left), len(right)) < self.reach or left[-1].isspace():
            return None
        whole = left + right
        for text in self.patterns:
            if text in (whole if self.wide_berth else left[-len(text) :] + right[: len(text)]):
                return None
        return left, right


def _flags(token: dict[str, Any], split_special_tokens: bool) -> int:
    stays_text = token["special"] and split_special_tokens
    return _LSTRIP * token["lstrip"] | _RSTRIP * token["rstrip"] | _STAYS_TEXT * stays_text


@loop
def _extract(
    text: np.ndarray,
    spans: np.ndarray,
    openings: np.ndarray,
    edges: np.ndarray,
    indices: np.ndarray,
    tokens: np.ndarray,
    out: np.ndarray,
) -> int:
    count = 0
    for index in range(len(spans)):
        start, end = wide(spans[index, 0]), wide(spans[index, 1])
        if end == MARK:
            count = put(out, count, start, end)
            continue
        at = start
        while at < end:
            eight, any_opens = load8(text, at), False
            for shift in range(0, 56, 8):
                any_opens |= openings[eight >> np.uint64(shift) & np.uint64(0xFFFF)]
            if not any_opens:
                at += 7
                continue
            while not openings[load8(text, at) & np.uint64(0xFFFF)]:
                at += 1
            node, ahead, token, stop = len(edges), at, -1, at + 1
            while ahead < end and node >= 0:
                code, ahead = character_at(text, ahead)
                node = find_pair(edges, node, code)
                if indices[node] >= 0:
                    token, stop = indices[node], ahead
            if token >= 0 and not tokens[token, 1] & _STAYS_TEXT:
                while tokens[token, 1] & _LSTRIP and at > start and is_white_space(text, at - 1):
                    at -= 1
                while tokens[token, 1] & _RSTRIP and stop < end and is_white_space(text, stop):
                    stop += 1
                if start < at:
                    count = put(out, count, start, at)
                count = put(out, count, tokens[token, 0], MARK)
                start = stop
            at = stop
        if start < end:
            count = put(out, count, start, end)
    return count
