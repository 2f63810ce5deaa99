"""A whole dataset or stream as `Rows`, in batches of bounded size."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import datasets
import numpy as np

from hfcollate import applying
from hfcollate.reader import Reader
from hfcollate.row_format import read_table
from hfcollate.rows import Rows
from hfcollate.schema import require_dataset
from hfcollate.streams.reading import peek_batches

SPLITS = (datasets.DatasetDict, datasets.IterableDatasetDict)


def is_live(data: Any) -> bool:
    return all(hasattr(data, name) for name in ("ds", "steps", "set_epoch"))


def row_batches(ds: Any, user: str, limit: int | None = None, epoch: int | None = None) -> Iterator[Rows]:
    """The first `limit` rows. They come in the batches that `apply` makes of them. `epoch` orders a stream."""
    require_dataset(ds, user)
    if isinstance(ds, datasets.IterableDataset):
        for place, table in peek_batches(ds, applying.BATCH_BYTES, limit, epoch):
            yield read_table(table, place.rows_before + np.arange(len(table)), "the stream")
        return
    reader = Reader(ds if limit is None or limit >= len(ds) else ds.select(range(limit), keep_in_memory=True))
    bounds = reader.batch_bounds(applying.BATCH_BYTES).tolist()
    for start, stop in itertools.pairwise(bounds):
        yield reader.rows(np.arange(start, stop))
