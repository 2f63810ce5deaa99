"""What a view and a collator can learn about the loop that feeds on them.

All that leans on the internals of accelerate and `Trainer` is here. If they change, masks would silently stop
changing between epochs; the tests that train with workers, with two processes and after a resume are the alarm.
"""

from __future__ import annotations

import sys
from typing import Any

import torch


class Epoch:
    """A view's epoch, in shared memory so that persistent workers see it change."""

    def __init__(self) -> None:
        self._shared = torch.zeros(1, dtype=torch.int64).share_memory_()

    @property
    def value(self) -> int:
        return int(self._shared.item())

    def follow_loader(self, view: Any) -> None:
        """For `__len__`, which samplers call as an epoch starts. Under DDP nothing calls the view's `set_epoch`."""
        loader = _loader_of(view)
        if loader is not None and _is_training(loader):
            self._shared[0] = loader.iteration

    def set(self, view: Any, epoch: int) -> None:
        """For `set_epoch`, which an evaluation loader calls too, with a count of its own."""
        loader = _loader_of(view)
        if loader is None or _is_training(loader):
            self._shared[0] = epoch


def under_trainer() -> bool:
    """Whether a loader that `Trainer` or accelerate prepared is being read."""
    return _active_loader() is not None


def under_dispatcher() -> bool:
    """Whether accelerate will slice each tensor of the batch along its first axis, as it does for streams."""
    return type(_active_loader()).__name__ == "DataLoaderDispatcher"


def _active_loader() -> Any:
    state = sys.modules.get("accelerate.state")
    return state and state.GradientState().active_dataloader


def _loader_of(view: Any) -> Any:
    loader = _active_loader()
    if loader is None or torch.utils.data.get_worker_info() is not None:
        return None
    return loader if loader.dataset is view else None


def _is_training(loader: Any) -> bool:
    return loader.worker_init_fn is not None  # `Trainer` seeds the workers of its training loader only
