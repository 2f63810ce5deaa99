"""A whole dataset or stream as `Rows`, in batches of bounded size."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import datasets
import numpy as np
import pyarrow as pa

from hfcollate import applying
from hfcollate.reader import Reader
from hfcollate.row_format import read_table
from hfcollate.rows import Rows
from hfcollate.schema import require_dataset

SPLITS = (datasets.DatasetDict, datasets.IterableDatasetDict)


def is_live(data: Any) -> bool:
    return all(hasattr(data, name) for name in ("ds", "steps", "set_epoch"))


def row_batches(ds: Any, user: str, limit: int | None = None) -> Iterator[Rows]:
    """The first `limit` rows. A `Dataset` comes in the batches that `apply` makes of it."""
    require_dataset(ds, user)
    if isinstance(ds, datasets.IterableDataset):
        yield from _stream_batches(ds if limit is None else ds.take(limit))
        return
    reader = Reader(ds if limit is None or limit >= len(ds) else ds.select(range(limit), keep_in_memory=True))
    bounds = reader.batch_bounds(applying.BATCH_BYTES).tolist()
    for start, stop in zip(bounds, bounds[1:], strict=False):
        yield reader.rows(np.arange(start, stop))


def _stream_batches(stream: Any) -> Iterator[Rows]:
    waiting: list[pa.Table] = []
    size = done = 0

    def joined() -> Rows:
        table = pa.concat_tables(waiting, promote_options="permissive")
        return read_table(table, np.arange(done, done + len(table)), "the stream")

    for table in copy.deepcopy(stream).with_format("arrow").iter(256):
        waiting.append(table)
        size += table.nbytes
        if size >= applying.BATCH_BYTES:
            rows = joined()
            waiting, size, done = [], 0, done + len(rows)
            yield rows
    if waiting:
        yield joined()
