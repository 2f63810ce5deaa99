"""Streams beside datasets, and the time and memory of very large jobs. Linux only: memory is read from /proc.

Each part prints its own table. "growth" and "tokens" need 6 GB of disk in the temporary folder.
"""

import functools
import multiprocessing
import re
import sys
import tempfile
from pathlib import Path

import datasets
import harness
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from torch.utils.data import DataLoader
from transformers import AutoTokenizer

import hfcollate as hc
from hfcollate import engines

MEMORY_TARGET = 1000  # MB
STREAM_TARGET = 1 / 1.5


def measured(work):
    """Run `work` in a new process: its seconds, its result, and its memory in MB before and at the peak.

    Memory is RssAnon, sampled every 5 ms. It leaves out mapped files, which the system drops when it needs to.
    """

    def memory(pid):
        found = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
        return int(found[1]) * 1024 / 1e6 if found else 0

    results, sender = multiprocessing.Pipe(duplex=False)
    engines.forget()
    child = multiprocessing.get_context("fork").Process(target=lambda: sender.send(harness.seconds(work)))
    before = peak = memory("self")
    child.start()
    sender.close()
    while not results.poll(0.005):
        peak = max(peak, memory(child.pid))
    elapsed, result = results.recv()
    child.join()
    return elapsed, result, before, peak


def megabytes(table):
    return pc.sum(pc.binary_length(table["text"])).as_py() / 1e6


def repeated(corpus, size):
    """The corpus over and over, to about `size` MB."""
    copies, rest = divmod(size, megabytes(corpus))
    rows = np.searchsorted(np.cumsum(pc.binary_length(corpus["text"])), rest * 1e6)
    return pa.concat_tables([corpus] * int(copies) + [corpus.slice(0, rows)])


def write_arrow(table, file):
    with pa.ipc.new_stream(str(file), table.schema) as writer:
        writer.write_table(table, max_chunksize=1000)
    return str(file)


def count_tokens(rows):
    batches = rows.with_format("arrow").iter(4096)
    return sum(pc.sum(pc.list_value_length(batch["input_ids"])).as_py() for batch in batches)


def packing(tok):
    return hc.Tokenize(tok, eos=True), hc.Pack(tok, 1024)


def streams(corpus, tok, args):
    collator, steps = hc.DataCollatorForCausalLM(tok, isolate="positions"), packing(tok)
    readers = {
        "Arrow batches": (steps, count_tokens),
        "Arrow batches, Tokenize alone": (steps[:1], count_tokens),
        "batches of 32 through `live`": (steps, lambda rows: sum(1 for _ in DataLoader(hc.live(rows), 32, **load))),
        "Python rows": (steps, lambda rows: sum(len(row["input_ids"]) for row in rows)),
    }
    load, ds, table = {"collate_fn": collator}, datasets.Dataset(corpus, fingerprint="corpus"), harness.Table()
    for name, (used, read) in readers.items():
        whole = functools.partial(lambda used, read, ds: read(hc.apply(ds, *used)), used, read)
        theirs, expected = harness.first_run(whole, ds, measure=int)
        ours, found = harness.first_run(lambda ds, whole=whole: whole(ds.to_iterable_dataset(4)), ds, measure=int)
        assert found == expected
        table.add(f"A stream, read as {name}", "`apply` on a `Dataset`", theirs, ours, round(STREAM_TARGET, 2))


def report(name, size, work):
    elapsed, tokens, before, peak = measured(work)
    verdict = "" if peak < MEMORY_TARGET else ", not met"
    rates = f"{elapsed:.2f} s | {size / elapsed:.0f} | {tokens / elapsed / 1e6:.1f}"
    print(f"| {name} | {size:,.0f} MB | {tokens:,} | {rates} | {before:.0f} MB | {peak:.0f} MB{verdict} |", flush=True)


def print_head():
    print(f"| Job | Text | Tokens | Time | MB/s | M tokens/s | Memory before | Peak |\n{'|---' * 8}|", flush=True)


def report_apply(name, table, steps, as_stream=False):
    def work():
        ds = datasets.Dataset.from_file(file)
        return count_tokens(hc.apply(ds.to_iterable_dataset() if as_stream else ds, *steps))

    with tempfile.TemporaryDirectory() as folder:
        file = write_arrow(table, Path(folder, "text.arrow"))
        report(name, megabytes(table), work)


def growth(corpus, tok, args):
    print_head()
    for size in args.megabytes:
        report_apply("a stream" if args.stream else "a `Dataset`", repeated(corpus, size), packing(tok), args.stream)


def document(corpus, tok, args):
    print_head()
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "text.arrow")

        def write():  # in another process, so that its memory isn't counted
            table = pa.table({"text": ["\n\n".join(repeated(corpus, 100)["text"].to_pylist())], "id": ["the one"]})
            write_arrow(table, file)
            return megabytes(table)

        def work(last):
            return count_tokens(hc.apply(datasets.Dataset.from_file(str(file)), hc.Tokenize(tok), last))

        size = measured(write)[1]
        for last in (hc.Pack(tok, 1024), hc.Window(tok, 1024)):
            report(f"one document, {last.name}", size, functools.partial(work, last))


def tokens(corpus, tok, args):
    """Pack over 2**31 stored tokens into one cache file; then open that and load batches from all over it."""
    with harness.on_disk(hc.apply(datasets.Dataset(corpus, fingerprint="corpus"), packing(tok)[0])) as once:
        each = count_tokens(once)
        copies = 2**31 // each + 1

        def pack():
            return hc.apply(datasets.concatenate_datasets([once] * copies), packing(tok)[1]).cache_files[0]["filename"]

        elapsed, file, _, peak = measured(pack)
        print(f"Packed {each * copies:,} tokens in {elapsed:.1f} s, with a peak of {peak:.0f} MB.")
        elapsed, ds = harness.seconds(lambda: datasets.Dataset.from_file(file))
        assert count_tokens(ds) == each * copies
        view, collator = hc.live(ds), hc.DataCollatorForCausalLM(tok, isolate="positions")
        for number in [0, len(ds) - 1, *np.random.default_rng(0).integers(len(ds), size=20).tolist()]:
            assert view[number] == ds[number]
        batch = harness.duration(harness.per_batch(view, collator, 32))
        print(f"Opened in {harness.duration(elapsed)}; a shuffled batch of 32 through live takes {batch}.")


def ray(corpus, tok, args):
    sys.path.append(str(Path(__file__).parent.parent / "examples"))
    import prepare_ray

    with tempfile.TemporaryDirectory() as folder, prepare_ray.cluster():
        shard, copies = Path(folder, "0.parquet"), round(300 / megabytes(corpus))
        pq.write_table(corpus, shard)
        shards = [str(shard.with_stem(str(copy))) for copy in range(1, copies + 1)]
        for name in shards:
            Path(name).hardlink_to(shard)
        for name in ("new", "warm"):
            out, size = Path(folder, name), megabytes(corpus) * copies
            elapsed, _ = harness.seconds(functools.partial(prepare_ray.prepare, shards, out, tok, 1024))
            print(
                f"Ray, {name} workers: {size:.0f} MB, Parquet to Parquet, in {elapsed:.1f} s: {size / elapsed:.0f} MB/s"
            )


def main():
    parts = {part.__name__: part for part in (streams, growth, document, tokens, ray)}
    parser = harness.corpus_parser(__doc__)
    parser.add_argument("part", nargs="?", choices=parts, default="streams")
    parser.add_argument("--model", default="openai-community/gpt2", help="whose tokenizer to use")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[30, 300, 3000], help="for growth")
    parser.add_argument("--stream", action="store_true", help="for growth: read the text as a stream")
    args = parser.parse_args()
    tok = AutoTokenizer.from_pretrained(args.model)
    if tok.eos_token is None:
        tok.eos_token = tok.sep_token
    corpus = pq.read_table(args.corpus, columns=["text"])
    hc.apply(datasets.Dataset(repeated(corpus, 4), fingerprint="start"), *packing(tok))  # loads the compiled kernels
    parts[args.part](corpus, tok, args)


if __name__ == "__main__":
    main()
