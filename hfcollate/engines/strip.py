"""The Strip normalizer, and its like for plain spaces."""

import numpy as np

from hfcollate.engines.chunk import Chunk, Rewriter
from hfcollate.engines.primitives import MARK, helper, is_white_space, loop, put, wide


class Strip(Rewriter):
    def __init__(self, left: bool, right: bool, only_spaces: bool = False) -> None:
        self.left, self.right, self.only_spaces = left, right, only_spaces

    def __call__(self, chunk: Chunk) -> Chunk:
        spans = chunk.spans.copy()
        _strip(chunk.text, spans, chunk.continues, self.left, self.right, self.only_spaces)
        return chunk._replace(spans=spans)

    def around_cut(self, left: str, right: str) -> tuple[str, str] | None:
        # Either end of the excerpt may be the end of a span.
        left, right = left.lstrip(), right.rstrip()
        return (left, right) if left and right and not left[-1].isspace() else None


@helper
def _goes(text: np.ndarray, at: int, only_spaces: bool) -> bool:
    return text[at] == 32 if only_spaces else is_white_space(text, at)


@loop
def _strip(text: np.ndarray, spans: np.ndarray, continues: bool, left: bool, right: bool, only_spaces: bool) -> None:
    for index in range(len(spans)):
        start, end = wide(spans[index, 0]), wide(spans[index, 1])
        if end != MARK:
            while left and not (continues and index == 0) and start < end and _goes(text, start, only_spaces):
                start += 1
            while right and start < end and _goes(text, end - 1, only_spaces):
                end -= 1
            put(spans, index, start, end)
