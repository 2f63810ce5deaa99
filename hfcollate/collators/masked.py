"""The collator for masked language models."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from hfcollate.collators.base import Batch, Collator
from hfcollate.columns import NOT_MODEL_INPUTS
from hfcollate.rows import Rows

_TOO_MANY_FOR_CHANCE = 8  # tokens in a batch that are all targets, and all unchanged


@dataclass(eq=False)
class DataCollatorForMaskedLM(Collator):
    """Pads rows that `Mask` made. Gives `input_ids`, `labels` and `attention_mask`, or what keeps packed rows apart.

    The rows' `token_type_ids` and their own numbers, such as `next_sentence_label`, come along. A row without any
    target is dropped and counted.

    >>> rows = [{"input_ids": [5, 99, 7], "labels": [-100, 6, -100]}, {"input_ids": [99], "labels": [8]}]
    >>> DataCollatorForMaskedLM(tokenizer)(rows)["labels"].tolist()
    [[-100, 6, -100], [8, -100, -100]]
    """

    causal = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.model is not None and self.for_stock_model and self.model.causal:
            raise ValueError(
                f"{self.name}: {self.model.name} predicts each next token from the earlier ones, so it can't learn "
                "from masks. Use DataCollatorForCausalLM without Mask, or load the model with AutoModelForMaskedLM "
                "(and is_decoder=False)."
            )

    def collate(self, rows: Rows) -> Batch:
        rows = self.masked_rows(rows)
        if "prefix_lengths" in rows.documents:  # a masked model reads all of a dialogue both ways
            plain = len(rows.documents["seq_lengths"].values) == len(rows) and "position_ids" not in rows.tokens
            rows = rows.without("prefix_lengths", "seq_lengths" if plain else None)
        batch = self.pad(rows)
        return batch | self.attention_inputs(rows, batch) | self.stacked(rows, classes=False)

    def masked_rows(self, rows: Rows) -> Rows:
        """The rows, checked and cut, that have a target."""
        rows = rows.without(*(name for name in NOT_MODEL_INPUTS if name not in self.token_columns))
        rows.require_aligned(self.name)
        if "labels" not in rows.tokens:
            raise ValueError(
                f"{self.name} needs masked rows, and these have no 'labels' for their tokens. Mask them afresh each "
                "epoch with live(ds, Mask(tokenizer)), or once with apply(ds, Mask(tokenizer))."
            )
        ids, labels = rows.ids(self.name).values, rows.tokens["labels"].values
        if len(ids) >= _TOO_MANY_FOR_CHANCE and np.array_equal(ids, labels):
            raise ValueError(
                f"{self.name} needs masked rows, and the 'labels' of these are a copy of their ids, so the model "
                "would learn to repeat its input. Use live(ds.remove_columns('labels'), Mask(tokenizer))."
            )
        if self.model is not None and self.model.vocab_size is not None:
            self._require_known_ids(rows, self.model.vocab_size)
        return self.keep_rows_with_targets(self.cut(rows))

    def _require_known_ids(self, rows: Rows, size: int) -> None:
        """Many people add the mask token themselves, and on a GPU the model's own error names nothing."""
        ids = rows.ids(self.name)
        if ids.values.max(initial=0) >= size:
            position = int(ids.values.argmax())
            raise ValueError(
                f"{self.name} got the id {ids.values[position]} in {rows.name_row(ids.row_of(position))}, and the "
                f"model has {size:,} ids. If you added tokens, such as the mask token, call "
                "model.resize_token_embeddings(len(tokenizer)) before you make the collator."
            )
