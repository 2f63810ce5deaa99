"""What the examples share: their options, their text, and a short run of `Trainer`."""

import argparse
import csv
import re
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import datasets
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments


def make_parser(description, steps, column="text", model=None):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", help="a UTF-8 text (a document a line), JSON Lines, CSV, TSV or Parquet file")
    parser.add_argument("--column", default=column, help=f"the column to read (default: {column})")
    parser.add_argument(
        "--model", default=model, help=f"a model's name or folder (default: {model or 'a small new one'})"
    )
    parser.add_argument("--steps", type=int, default=steps, help=f"training steps (default: {steps})")
    return parser


def load_file(path, column="text"):
    """Read a file with `load_dataset`, with the arguments that keep its text as it was written."""
    # Without these pandas reads the cell NA as null and 007 as 7. "utf-8-sig" skips a byte-order mark.
    table = {"converters": {column: str}, "na_filter": False, "encoding": "utf-8-sig"}
    builder, options = {
        ".csv": ("csv", table),
        ".tsv": ("csv", table | {"sep": "\t", "quoting": csv.QUOTE_NONE}),
        ".json": ("json", {}),
        ".jsonl": ("json", {}),
        ".ndjson": ("json", {}),
        ".parquet": ("parquet", {}),
    }.get(Path(re.sub(r"\.(gz|bz2|xz|zst|zip)$", "", str(path).lower())).suffix, ("text", {"encoding": "utf-8-sig"}))
    try:
        rows = datasets.load_dataset(builder, data_files=str(path), split="train", **options)
    except (datasets.exceptions.DatasetGenerationError, FileNotFoundError, ValueError) as error:
        sys.exit(f"Can't read {path} as UTF-8 {builder}: {error.__cause__ or error}")
    if builder == "csv" and "__index_level_0__" in rows.column_names:  # pandas took the extra cells for an index
        sys.exit(f"The rows of {path} have more cells than its header. Put cells that hold a comma in double quotes.")
    return rows


def load_text(args):
    """The user's file, or else the paragraphs of Python's own manual."""
    if args.data:
        return load_file(args.data, args.column)
    found = (part for topic in topics.values() for part in topic.split("\n\n") if len(part) >= 100)
    return datasets.Dataset.from_dict({args.column: list(dict.fromkeys(found))})


class PrintLoss(TrainerCallback):
    def on_log(self, args, state, control, logs=None, **kwargs):
        if "loss" in logs:
            print(f"step {state.global_step:4}  loss {logs['loss']:.3f}", flush=True)


def train(model, rows, collator, args, batch_size, learning_rate, **options):
    """Train for `args.steps` steps and print the loss. Nothing is saved. `options` go to `TrainingArguments`."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=args.steps,
            per_device_train_batch_size=batch_size,
            learning_rate=learning_rate,
            logging_steps=max(args.steps // 6, 1),
            save_strategy="no",
            disable_tqdm=True,
            **{"dataloader_pin_memory": False} | options,
        )
        trainer = Trainer(model, arguments, train_dataset=rows, data_collator=collator, callbacks=[PrintLoss()])
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return trainer
