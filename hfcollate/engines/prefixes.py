"""Puts a space or a "▁" in front of each span, and writes spaces as "▁"."""

import numpy as np

from hfcollate.engines.chunk import Chunk, Rewriter, new_text
from hfcollate.engines.primitives import MARK, ROW_END, copy, copy16, load8, loop, padded, put

# Which spans get the mark. Only ALWAYS adds it to a span that has it.
NEVER, FIRST_OF_ROW, WHERE_MISSING, ALWAYS = range(4)


class Prefix(Rewriter):
    """`mark` is one character. With `for_spaces` it replaces every space first."""

    def __init__(self, mark: str, when: int, for_spaces: bool) -> None:
        self.when = when
        self.space = mark if for_spaces else " "
        self.mark = padded(len(mark.encode()))
        self.mark[:] = list(mark.encode())

    def __call__(self, chunk: Chunk) -> Chunk:
        for_spaces = self.space != " "
        marks = len(chunk.spans) + (int(np.count_nonzero(chunk.text == 32)) if for_spaces else 0)
        text, spans = new_text(len(chunk.text) + marks * len(self.mark)), np.empty_like(chunk.spans)
        size = _mark(chunk.text, chunk.spans, chunk.continues, self.mark, self.when, for_spaces, text, spans)
        return chunk._replace(text=text[:size], spans=spans)

    def around_cut(self, left: str, right: str) -> tuple[str, str]:
        return left.replace(" ", self.space), right.replace(" ", self.space)


@loop
def _mark(
    text: np.ndarray,
    spans: np.ndarray,
    continues: bool,
    mark: np.ndarray,
    when: int,
    for_spaces: bool,
    out: np.ndarray,
    out_spans: np.ndarray,
) -> int:
    size, opens_row = 0, True
    for index in range(len(spans)):
        start, end, first = spans[index, 0], spans[index, 1], size
        if end == MARK:
            put(out_spans, index, start, end)
            opens_row = start == ROW_END
            continue
        if start < end and not (continues and index == 0):
            has_mark = (load8(text, start) ^ load8(mark, 0)) << np.uint64(64 - 8 * len(mark)) == 0
            missing = not has_mark and not (for_spaces and text[start] == 32)
            if when == ALWAYS or (missing and (when == WHERE_MISSING or (when == FIRST_OF_ROW and opens_row))):
                size = copy(out, size, mark, 0, len(mark))
        if for_spaces:
            for at in range(start, end):
                byte = text[np.uint64(at)]
                copy16(out, size, mark, 0)  # written in any case: a branch here would be unpredictable
                out[np.uint64(size)] = mark[0] if byte == 32 else byte
                size += len(mark) if byte == 32 else 1
        else:
            size = copy(out, size, text, start, end - start)
        put(out_spans, index, first, size)
    return size
