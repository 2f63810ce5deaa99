"""How a `live` batch reaches a collator without becoming Python lists."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from hfcollate import columns
from hfcollate.rows import Rows


class RowView(Mapping[str, Any]):
    """One row of a batch. It reads like the stored row, and our collators reach through it to the whole batch.

    It is no `dict`, so `Trainer` doesn't filter its columns.
    """

    __slots__ = ("index", "rows")

    def __init__(self, rows: Rows, index: int) -> None:
        self.rows = rows
        self.index = index

    def __getitem__(self, name: str) -> Any:
        rows = self.rows
        if name in rows.other:
            value = rows.other[name][self.index]
            return value.as_py() if columns.is_arrow(rows.other[name]) else value
        if name == "attention_mask" and rows.documents:
            return {field: column[self.index].tolist() for field, column in rows.documents.items()}
        return (rows.documents if name == "seq_lengths" else rows.tokens)[name][self.index].tolist()

    def __iter__(self) -> Iterator[str]:
        yield from self.rows.other
        yield from self.rows.tokens
        if self.rows.documents:
            yield from ("seq_lengths", "attention_mask")

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr(dict(self))


def views_of(rows: Rows) -> list[RowView]:
    return [RowView(rows, index) for index in range(len(rows))]


def rows_behind(features: Sequence[Any]) -> Rows | None:
    """The rows that `features` stand for, if all of them are views."""
    runs: list[tuple[Rows, list[int]]] = []
    for view in features:
        if type(view) is not RowView:
            return None
        if not runs or view.rows is not runs[-1][0]:
            runs.append((view.rows, []))
        runs[-1][1].append(view.index)
    parts = [rows if places == list(range(len(rows))) else rows.take(np.array(places)) for rows, places in runs]
    return Rows.concatenate(parts) if all(part.names == parts[0].names for part in parts) else None
