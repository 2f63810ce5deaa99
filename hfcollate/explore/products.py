"""Quicker float32 matrix products on the CPU, for a forward pass without gradients.

They are nine tenths of such a pass. torch gives them to MKL, which leaves an AMD processor's widest instructions
unused; oneDNN, which torch also ships and its compiler calls, uses them at the same precision.
"""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


def quick_products(model: Any) -> Any:
    """A context for calls of `model`. It does nothing where it can't help."""
    suits = (
        torch.backends.cpu.get_cpu_capability() == "AVX512"
        and torch.backends.mkldnn.is_available()
        and torch.backends.mkldnn.enabled
        and not torch.is_autocast_enabled("cpu")
        and all(map(_is_plain, model.parameters()))
        and not any(
            hasattr(part, "_orig_mod") or getattr(part, "_compiled_call_impl", None) for part in model.modules()
        )
        and _works()
    )
    return _OneDnn() if suits else contextlib.nullcontext()


def _product(inputs: Any, weight: Any, bias: Any) -> Any:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def _works() -> bool:
    """The op is private, so another torch may lack it, or take other arguments, or mean something else by them."""
    values = torch.arange(-10, 12, dtype=torch.float32, device="cpu")
    inputs, weight, bias = values[:12].view(3, 4), values[12:20].view(2, 4), values[20:]
    try:
        return torch.equal(_product(inputs, weight, bias), inputs @ weight.t() + bias)
    except (AttributeError, RuntimeError, TypeError):
        return False


class _OneDnn(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if len(args) == 3 and not kwargs and function in (torch.nn.functional.linear, torch.addmm):
            # GPT-2's layers call addmm, with the weight the other way round.
            inputs, weight, bias = (args[1], args[2].t(), args[0]) if function is torch.addmm else args
            fits = weight.ndim == 2 and inputs.ndim > 1 and inputs.numel() > 0 and weight.numel() > 0
            dense = fits and (weight.is_contiguous() or weight.t().is_contiguous())
            plain_bias = bias is None or (_is_plain(bias) and bias.shape == weight.shape[:1] and bias.is_contiguous())
            if dense and plain_bias and _is_plain(inputs) and _is_plain(weight):
                return _product(inputs, weight, bias)
        return function(*args, **(kwargs or {}))


def _is_plain(tensor: Any) -> bool:
    ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return bool(ordinary and tensor.is_cpu and tensor.dtype == torch.float32)
