"""Strings with an id each, to be walked one character at a time."""

import numpy as np
import pyarrow as pa

from hfcollate.engines.definition import utf8
from hfcollate.engines.primitives import character_at, descend, loop, pair_table, place_pair


class Trie:
    """`find_pair(edges, node, code point)` is a node's child, or -1. The root is `len(edges)`.

    `ids[node]` is the id of the string that ends there, or -1; so is `ids[-1]`, for "no node".
    """

    def __init__(self, strings: pa.Array | list[str], ids: np.ndarray) -> None:
        text = utf8(strings)
        self.edges = pair_table(np.count_nonzero(text.values & 0xC0 != 0x80))
        self.ids = np.full(len(self.edges) + 2, -1, np.int32)
        _insert(text.values, text.offsets, ids.astype(np.int32), self.edges, self.ids)

    def nodes(self, strings: pa.Array | list[str], below: np.ndarray | None = None) -> np.ndarray:
        """Where each string leads, from the root or from its node in `below`."""
        text = utf8(strings)
        nodes = np.full(len(text), len(self.edges)) if below is None else below.copy()
        _walk(text.values, text.offsets, self.edges, nodes)
        return nodes

    def ids_of(self, strings: pa.Array | list[str]) -> np.ndarray:
        return self.ids[self.nodes(strings)]


@loop
def _insert(text: np.ndarray, offsets: np.ndarray, given: np.ndarray, edges: np.ndarray, ids: np.ndarray) -> None:
    for index in range(len(given)):
        node, at = len(edges), offsets[index]
        while at < offsets[index + 1]:
            code, at = character_at(text, at)
            node = place_pair(edges, node, code)
        ids[node] = given[index]


@loop
def _walk(text: np.ndarray, offsets: np.ndarray, edges: np.ndarray, nodes: np.ndarray) -> None:
    for index in range(len(nodes)):
        nodes[index] = descend(edges, nodes[index], text, offsets[index], offsets[index + 1])
