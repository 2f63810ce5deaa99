"""How each architecture of transformers can be made to keep packed documents apart."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from importlib import resources
from typing import Any

ROUTES = frozenset({"positions", "mask", "prefix", "flash"})


@dataclass(frozen=True)
class Layers:
    """What the layers that share one mask can see."""

    name: str | None = None  # the mask's key, for a model that takes a dict of them
    reach: int | None = None  # the greatest distance from a query to a key
    chunk: int | None = None  # a query sees only its own run of so many tokens


@dataclass(frozen=True)
class Packing:
    """The routes that isolate documents in one model. Without any, `obstacle` says why."""

    routes: frozenset[str] = frozenset()
    layers: tuple[Layers, ...] = (Layers(),)
    verified: bool = False
    obstacle: str = ""


@functools.cache
def table() -> dict[str, frozenset[str]]:
    text = resources.files(__package__).joinpath("architectures.txt").read_text(encoding="utf-8")
    lines = (line.split() for line in text.splitlines() if not line.startswith("#"))
    return {name: frozenset(traits) for name, *traits in lines}


def traits_of(model: Any) -> frozenset[str] | None:
    kind = type(model)
    return table().get(kind.__name__) if kind.__module__.startswith("transformers.models.") else None


def packing_of(model: Any, traits: frozenset[str] | None, causal: bool | None) -> Packing:
    if traits is None:
        return Packing(obstacle="it is not among the architectures that hfcollate has verified")
    config = model.config
    window = getattr(config, "sliding_window", None)
    reach = window and (window - 1 if causal else window)
    layers: tuple[Layers, ...] = (Layers(reach=reach if "window" in traits else None),)
    if "by_layer" in traits:
        layers = tuple(
            Layers(name, reach if name == "sliding_attention" else None)
            for name in sorted(set(config.layer_types))
        )
    return Packing(traits & ROUTES, layers, True, "it mixes them whatever it is given")
