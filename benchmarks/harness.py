"""What the benchmarks share: a corpus, cold and warm timing, and a table of ratios against their targets."""

import argparse
import contextlib
import gc
import logging
import statistics
import tempfile
import time
import warnings

import datasets
import pyarrow.parquet as pq
import transformers
from torch.utils.data import DataLoader, IterableDataset

import hfcollate as hc
from hfcollate import engines

datasets.disable_progress_bars()
transformers.logging.set_verbosity_error()
logging.getLogger("hfcollate").setLevel(logging.ERROR)
warnings.simplefilter("ignore", hc.DroppedDataWarning)


def corpus_parser(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("corpus", help="a Parquet file with a column 'text'")
    return parser


@contextlib.contextmanager
def on_disk(ds):
    """A copy of `ds` in a new folder: mapped from disk, with an empty `datasets` cache."""
    with tempfile.TemporaryDirectory() as folder:
        ds.save_to_disk(folder)
        yield datasets.load_from_disk(folder)


def load_corpus(path, copies=1):
    return datasets.concatenate_datasets([datasets.Dataset(pq.read_table(path, columns=["text"]))] * copies)


def seconds(work):
    gc.collect()
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def first_run(work, ds, repeats=3, measure=len):
    """The median time of `work(ds)`, each time with an empty cache and no engine loaded; and `measure(result)`."""
    times = []
    for _ in range(repeats):
        with on_disk(ds) as copy:
            engines.forget()
            elapsed, result = seconds(lambda copy=copy: work(copy))
            times.append(elapsed)
            measured = measure(result)
    return statistics.median(times), measured


def per_batch(ds, collator, batch_size, budget=1.0):
    """The median time of a shuffled batch through a `DataLoader`, over about `budget` seconds.

    A stream isn't shuffled, and gets the mean, as it does the work for many batches at once.
    """
    is_stream = isinstance(ds, IterableDataset)
    loader = DataLoader(ds, batch_size=batch_size, shuffle=not is_stream, drop_last=True, collate_fn=collator)
    next(iter(loader))
    times, deadline = [], time.perf_counter() + budget
    while time.perf_counter() < deadline or len(times) < 3:
        before = time.perf_counter()
        for _ in loader:
            now = time.perf_counter()
            times.append(now - before)
            before = now
            if now > deadline and len(times) >= 3:
                break
    return statistics.mean(times) if is_stream else statistics.median(times)


def duration(value):
    return f"{value:.2f} s" if value >= 1 else f"{value * 1e3:.3g} ms"


class Table:
    """Prints a Markdown row as each comparison ends."""

    def __init__(self):
        print("| Work | Peer | Peer's | Ours | Ratio | Target |\n|---|---|---|---|---|---|", flush=True)

    def add(self, work, peer, theirs, ours, target, unit=duration):
        ratio = theirs / ours
        verdict = "" if target is None else f"{target:g}×" + ("" if ratio >= target else ", not met")
        print(f"| {work} | {peer} | {unit(theirs)} | {unit(ours)} | {ratio:.1f}× | {verdict} |", flush=True)
