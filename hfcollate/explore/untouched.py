"""Running someone's model or collator without leaving a trace."""

from __future__ import annotations

import contextlib
import copy
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch


@contextlib.contextmanager
def own_random_state(seed: int | None = None) -> Iterator[None]:
    """Python's, NumPy's and torch's global generators are put back afterwards."""
    python, numpy = random.getstate(), np.random.get_state()
    devices = list(range(torch.cuda.device_count())) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices, device_type="cuda"):
            if seed is not None:
                random.seed(seed)
                np.random.seed(seed)
                torch.default_generator.manual_seed(seed)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextlib.contextmanager
def borrowed(model: Any) -> Iterator[None]:
    """The model in evaluation mode and without gradients. Afterwards each module has the attributes that it had.

    That covers more than the mode: a forward pass can replace BigBird's attention layers, or a rotary table.
    """
    saved = [(module, dict(vars(module)), copy.copy(module._modules), copy.copy(module._buffers))
             for module in model.modules()]  # fmt: skip
    try:
        model.eval()
        with torch.no_grad():  # not inference_mode: what a model caches under it would break training later
            yield
    finally:
        for module, attributes, children, buffers in saved:
            for now, before in ((vars(module), attributes), (module._modules, children), (module._buffers, buffers)):
                now.update(before)
