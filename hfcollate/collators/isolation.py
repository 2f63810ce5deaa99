"""The inputs that keep the documents of a packed row from seeing each other."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from hfcollate.collators.model_facts import ModelFacts
from hfcollate.collators.patterns import MAX_MASK_CELLS, Runs
from hfcollate.ragged import Ragged

UNKNOWN = ModelFacts("the model", takes_any_keyword=True)


def check_isolate(isolate: str | None, facts: ModelFacts | None) -> None:
    if isolate not in (None, "positions", "mask", "none"):
        raise ValueError(f'isolate must be "positions", "mask", "none" or None, but got {isolate!r}.')
    if (
        isolate in ("positions", "mask")
        and facts
        and facts.packing.verified
        and isolate not in facts.packing.routes
    ):
        raise ValueError(f'isolate="{isolate}" does not keep documents apart in {facts.name}. Leave it out.')


def isolating_inputs(
    seq_lengths: Ragged,
    width: int,
    *,
    left: bool,
    causal: bool | None,
    facts: ModelFacts | None,
    isolate: str | None,
    position_ids: np.ndarray | None = None,
    prefix_lengths: Ragged | None = None,
    allowed: np.ndarray | None = None,
) -> dict[str, Any]:
    runs = Runs(seq_lengths, width, left=left)
    if isolate == "none":
        return {"attention_mask": runs.real().astype(np.int64)}
    model = facts or UNKNOWN
    causal = causal if model.causal is None else model.causal
    patterned = prefix_lengths is not None or allowed is not None
    routes = {isolate} if isolate else model.packing.routes
    if not routes and facts is None and patterned and seq_lengths.lengths.max(initial=0) <= 1:
        routes = {"mask"}
    if not routes:
        why = model.packing.obstacle or "the collator was given no model"
        raise ValueError(
            f"Can't keep packed documents apart in {model.name}: {why}. Pass model= or isolate=."
        )
    inputs: dict[str, Any] = {"position_ids": runs.positions(model.position_origin)}
    if position_ids is not None:
        own = np.where(runs.real(), position_ids + model.position_origin, inputs["position_ids"])
        patterned = patterned or not np.array_equal(own, inputs["position_ids"])
        inputs["position_ids"] = own
    if "flash" in (model.attention or "") and not patterned:
        bounds = runs.bounds.astype(np.int32)
        inputs |= {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds}
        return inputs | {"max_length_q": runs.longest, "max_length_k": runs.longest}
    if "positions" in routes and not patterned:
        return inputs | ({"use_cache": False} if causal is not False and model.takes("use_cache") else {})
    layers = model.packing.layers
    shape = np.broadcast_shapes((len(seq_lengths), 1, width, width), np.shape(allowed))
    if math.prod(shape) * len(layers) > MAX_MASK_CELLS:
        raise ValueError(f"The attention mask would be larger than the limit of {MAX_MASK_CELLS:,} values.")
    prefixes = prefix_lengths.values if prefix_lengths is not None else seq_lengths.values * (not causal)
    masks = {kind.name: runs.mask(prefixes, kind, model.dtype, allowed) for kind in layers}
    return inputs | {"attention_mask": masks.get(None, masks)}
