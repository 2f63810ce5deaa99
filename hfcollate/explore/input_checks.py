"""Faults in how batches fit the model: its tables, its attention, and their shapes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from hfcollate.columns import NO_TARGET
from hfcollate.explore.feed import Feed
from hfcollate.explore.findings import Finding
from hfcollate.explore.sample import Sample

HEAVY_PADDING = 0.5


def tables(sample: Sample) -> Iterator[Finding]:
    facts, rows = sample.facts, sample.rows
    if not rows:
        return
    ids = [row.ids for row in rows]
    if sample.kind not in ("tags", "none") and not facts.is_encoder_decoder:
        ids += [row.labels[row.labels != NO_TARGET] for row in rows if row.labels is not None]
    found, size = np.concatenate(ids), _embedded_ids(sample)
    if size and len(found) and not 0 <= found.min() <= found.max() < size:
        yield Finding(
            "beyond_table",
            f"A batch holds the id {found.min() if found.min() < 0 else found.max()}, and {facts.name} has {size:,}.",
            "After adding tokens, call model.resize_token_embeddings(len(tokenizer)). Otherwise use the model's own "
            "tokenizer, and -100 for labels that don't count.",
        )
    if facts.max_positions:
        # A model whose positions start past its pad id gives padding none of its own.
        counted = (row.length if facts.position_origin else len(row.ids) for row in rows if row.positions is None)
        given = (row.positions.max(initial=0) + 1 - facts.position_origin for row in rows if row.positions is not None)
        if (needed := max([*counted, *given])) > facts.max_positions:
            yield Finding(
                "beyond_table",
                f"A row needs {needed:,} positions, and {facts.name} has {facts.max_positions:,}.",
                f"Cut rows first: Window(tokenizer, {facts.max_positions}).",
            )
    largest = max((row.types.max(initial=0) for row in rows if row.types is not None), default=0)
    if facts.type_vocab_size and largest >= facts.type_vocab_size:
        yield Finding(
            "beyond_table",
            f"A batch holds the type id {largest}, and {facts.name} has a table of {facts.type_vocab_size}.",
            "Remove the column 'token_type_ids', or build the model with a larger type_vocab_size.",
        )


def _embedded_ids(sample: Sample) -> int | None:
    """The table's own size: a config can say less, as where a model has further ids for pictures."""
    try:
        size = sample.trainer.model.get_input_embeddings().num_embeddings
    except (AttributeError, NotImplementedError):
        size = None
    return size or sample.facts.vocab_size


def sparse_attention(sample: Sample, evaluation: list[Feed]) -> Iterator[Finding]:
    sparse = [part for part in sample.trainer.model.modules() if _wants_blocks(part)]
    if not sparse or not sample.rows:
        return
    config = sparse[0].config
    limit = (5 + 2 * config.num_random_blocks) * config.block_size
    remedy = "Use DataCollatorForBigBird(tokenizer, model=model), which pads past that."
    if any(part.attention_type != "block_sparse" for part in sparse):
        yield Finding(
            "full_attention",
            f"{sample.facts.name} has fallen to full attention, after an input of at most {limit} tokens; its config "
            "still says block_sparse.",
            f'Call set_attention_type("block_sparse") on its base model. {remedy}',
        )
        return
    widths: list[float] = [len(batch.rows[0].ids) for batch in sample.batches]
    widths += [_width(sample, feed, rows) for feed in evaluation for rows in feed.rows()]
    alone = [_width(sample, sample.feed, [row]) for batch in sample.batches for row in batch.features]
    # Any batch whose rows all are short will do it, and an epoch's last may be small.
    short, size, args = np.mean(np.array(alone) <= limit), sample.feed.batch_size, sample.trainer.args
    last = (sample.feed.size or 0) % size * (not args.dataloader_drop_last)
    expected = short**size * batches_in_run(sample) + (short**last if last else 0)
    if min(widths) <= limit or expected > 0.01:
        cause = f"A batch is {min(widths):,} tokens wide" if min(widths) <= limit else f"{short:.0%} of rows are short"
        yield Finding(
            "full_attention",
            f"{cause}, and one batch of at most {limit} switches {sample.facts.name} to full attention for good.",
            remedy,
        )


def _wants_blocks(part: Any) -> bool:
    config = getattr(part, "config", None)
    return hasattr(part, "set_attention_type") and getattr(config, "attention_type", None) == "block_sparse"


def _width(sample: Sample, feed: Feed, rows: list[Any]) -> float:
    try:
        return len(sample.read(feed.collate(rows))[0].ids)
    except ValueError:  # alone, a row may be refused for having no target
        return math.inf


def batches_in_run(sample: Sample) -> float:
    """Over all processes."""
    args = sample.trainer.args
    if args.max_steps > 0:
        return float(args.max_steps * args.gradient_accumulation_steps * args.world_size)
    return float(args.num_train_epochs * math.ceil((sample.feed.size or 0) / sample.feed.batch_size))


def padding(sample: Sample) -> Iterator[Finding]:
    slots, real = sum(len(row.ids) for row in sample.rows), sum(row.length for row in sample.rows)
    unmasked = "attention_mask" not in sample.keys and "position_ids" not in sample.keys
    # A causal model never looks to the right.
    visible = any(not row.real[: 1 if sample.facts.causal else None].all() for row in sample.rows)
    if unmasked and visible and sample.facts.causal is not None and "attention_mask" in sample.facts.inputs:
        yield Finding(
            "padding_seen",
            f"The batches are padded and have no attention_mask, so {sample.facts.name} reads the padding as text.",
            "Keep the tokenizer's attention_mask, or tokenize without padding and let the collator pad.",
        )
    if slots and (share := 1 - real / slots) > HEAVY_PADDING:
        yield Finding(
            "heavy_padding",
            f"{share:.0%} of these batches is padding, which costs as much time as text.",
            "Pack the rows, with Pack(tokenizer, length); or pad each batch to its longest row only, and pass "
            'train_sampling_strategy="group_by_length". stats(ds) compares these.',
        )


def dispatch(sample: Sample) -> Iterator[Finding]:
    if not sample.feed.streamed or sample.trainer.accelerator.dispatch_batches is False:
        return
    tensors = {key: value for key, value in sample.batches[0].inputs.items() if torch.is_tensor(value) and value.ndim}
    rows = len(next(iter(tensors.values()), ()))
    if flat := [key for key, value in tensors.items() if len(value) != rows]:
        yield Finding(
            "sliced_batch",
            f"For a stream, Trainer slices each tensor along its first axis, and that is no axis of rows in {flat}.",
            'Pass TrainingArguments(accelerator_config={"dispatch_batches": False}).',
        )
