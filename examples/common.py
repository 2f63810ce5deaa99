"""What the examples share: their options, their text, and a short run of `Trainer`."""

import argparse
import csv
import glob
import re
import sys
import tempfile
import traceback
from pathlib import Path
from pydoc_data.topics import topics

import datasets
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

FORMS = {
    "text": "A file that isn't named .jsonl, .json, .csv, .tsv or .parquet must be UTF-8 text, a document a line.",
    "csv": "A table must be UTF-8 with its header on line 1. Cells are parted by tabs in a .tsv and by commas (not "
    "semicolons) in a .csv, where a cell that holds a comma goes in double quotes.",
    "json": "A JSON Lines file must be UTF-8, with one object a line and nothing else.",
    "parquet": "A .parquet file must hold one whole table.",
}


def make_parser(description, steps, column="text", model=None):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", help="a UTF-8 text (a document a line), JSON Lines, CSV, TSV or Parquet file")
    parser.add_argument("--column", default=column, help=f"the column to read (default: {column})")
    parser.add_argument(
        "--model", default=model, help=f"a model's name or folder (default: {model or 'a small new one'})"
    )
    parser.add_argument("--steps", type=int, default=steps, help=f"training steps (default: {steps})")
    return parser


def run(main):
    """Run an example. What hfcollate refuses is told without a traceback, since its message holds the remedy."""
    try:
        main()
    except (TypeError, ValueError) as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if not frame.f_globals["__name__"].startswith("hfcollate."):
            raise
        sys.exit(str(error))


def pretrained(auto_class, name, **options):
    """The tokenizer or model that an option such as --model names."""
    try:
        return auto_class.from_pretrained(name, **options)
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        sys.exit(f"{auto_class.__name__} can't load {name!r}. Check the name, and the kind of model. {cause}")


def load_file(path, column="text", *others, required=True):
    """Read a file with `load_dataset`, with the arguments that keep the text of these columns as it was written."""
    columns = [column, *filter(None, others)]
    if not Path(path).is_file():
        sys.exit(f"{path} is not a file. Give --data one text, JSON Lines, CSV, TSV or Parquet file.")
    # Without these pandas reads the cell NA as null and 007 as 7. "utf-8-sig" skips a byte-order mark.
    table = {"converters": dict.fromkeys(columns, str), "na_filter": False, "encoding": "utf-8-sig"}
    builder, options = {
        ".csv": ("csv", table),
        ".tsv": ("csv", table | {"sep": "\t", "quoting": csv.QUOTE_NONE}),
        ".json": ("json", {}),
        ".jsonl": ("json", {}),
        ".ndjson": ("json", {}),
        ".parquet": ("parquet", {}),
    }.get(Path(re.sub(r"\.(gz|bz2|xz|zst|zip)$", "", str(path).lower())).suffix, ("text", {"encoding": "utf-8-sig"}))
    form = FORMS[builder]
    try:
        rows = datasets.load_dataset(builder, data_files=glob.escape(str(path)), split="train", **options)
    except (datasets.exceptions.DatasetGenerationError, OSError, StopIteration, ValueError) as error:
        cause = error.__cause__ or error
        if isinstance(cause, StopIteration) or re.search("at least one example|to no data|No columns", str(cause)):
            sys.exit(f"{path} has no rows.")
        sys.exit(f"Can't read {path}. {form} The reader said: {cause}")
    if builder == "csv" and "__index_level_0__" in rows.column_names:  # pandas took the extra cells for an index
        sys.exit(f"The rows of {path} have more cells than its header. {form}")
    if required and (missing := [name for name in columns if name not in rows.column_names]):
        sys.exit(f"{path} has no column {missing[0]!r}, only {rows.column_names}. Name yours (see --help). {form}")
    return rows


def load_text(args, *others):
    """The user's file, or else the paragraphs of Python's own manual."""
    if args.data:
        return load_file(args.data, args.column, *others)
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
