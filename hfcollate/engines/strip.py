"""The Strip normalizer."""

import numpy as np

from hfcollate.engines.chunk import Chunk, Rewriter
from hfcollate.engines.primitives import MARK, is_white_space, loop, put, wide


class Strip(Rewriter):
    def __init__(self, left: bool, right: bool) -> None:
        self.left, self.right = left, right

    def __call__(self, chunk: Chunk) -> Chunk:
        spans = chunk.spans.copy()
        _strip(chunk.text, spans, chunk.continues, self.left, self.right)
        return chunk._replace(spans=spans)

    def around_cut(self, left: str, right: str) -> tuple[str, str] | None:
        # Either end of the excerpt may be the end of a span.
        left, right = left.lstrip(), right.rstrip()
        return (left, right) if left and right and not left[-1].isspace() else None


@loop
def _strip(text: np.ndarray, spans: np.ndarray, continues: bool, left: bool, right: bool) -> None:
    for index in range(len(spans)):
        start, end = wide(spans[index, 0]), wide(spans[index, 1])
        if end != MARK:
            while left and not (continues and index == 0) and start < end and is_white_space(text, start):
                start += 1
            while right and start < end and is_white_space(text, end - 1):
                end -= 1
            put(spans, index, start, end)
