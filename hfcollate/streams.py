"""`apply` and `live` on an `IterableDataset`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from hfcollate.row_format import read_table, write_table
from hfcollate.schema import features_after
from hfcollate.steps.base import Context, Step, run_steps


def apply_to_stream(stream: Any, steps: Sequence[Step]) -> Any:
    features = stream.features and features_after(steps, stream.features)
    run = functools.partial(_run, steps, Context())
    return stream.with_format("arrow").map(run, batched=True, features=features).with_format(None)


def _run(steps: Sequence[Step], context: Context, table: pa.Table) -> pa.Table:
    result = write_table(run_steps(steps, read_table(table), context))
    context.tally.warn_of_growth()
    return result
