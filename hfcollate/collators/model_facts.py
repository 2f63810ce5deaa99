"""The few facts that a collator keeps about a model."""

from __future__ import annotations

import inspect
from dataclasses import dataclass, field
from typing import Any

import torch

from hfcollate.collators.architectures import Packing, packing_of, traits_of


@dataclass(frozen=True)
class ModelFacts:
    """What a collator needs to know of a model. None means unknown, or not applicable."""

    name: str
    model_type: str | None = None
    inputs: frozenset[str] = frozenset()
    takes_any_keyword: bool = False
    type_vocab_size: int | None = None
    vocab_size: int | None = None
    position_origin: int = 0
    max_positions: int | None = None
    is_encoder_decoder: bool = False
    causal: bool | None = None
    attention: str | None = None
    dtype: str = "float32"
    decoder_start_id: int | None = None
    bigbird: tuple[int, int] | None = None
    shifts_labels: bool = True
    takes_shift_labels: bool = True
    packing: Packing = field(default_factory=Packing)

    def takes(self, name: str) -> bool:
        return self.takes_any_keyword or name in self.inputs

    @classmethod
    def of(cls, model: Any) -> ModelFacts:
        if isinstance(model, ModelFacts):
            return model
        if not isinstance(model, torch.nn.Module):
            raise TypeError(
                f"model= takes the model itself, a torch.nn.Module, but got {type(model).__name__}. "
                "Load it first, as in AutoModelForCausalLM.from_pretrained(name)."
            )
        model = _unwrap(model)
        parameters = inspect.signature(model.forward).parameters.values()
        config = getattr(model, "config", None)
        model_type = getattr(config, "model_type", None)
        tables = {
            name.rpartition(".")[2]: part
            for name, part in model.named_modules()
            if isinstance(part, torch.nn.Embedding)
        }
        types, positions = (
            tables.get("token_type_embeddings"),
            tables.get("position_embeddings", tables.get("wpe")),
        )
        origin = 0 if positions is None or positions.padding_idx is None else positions.padding_idx + 1
        traits = traits_of(model)
        causal = None if traits is None else "causal" in traits
        sparse = model_type == "big_bird" and config.attention_type == "block_sparse"
        dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)
        return cls(
            name=type(model).__name__,
            model_type=model_type,
            inputs=frozenset(p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)),
            takes_any_keyword=any(p.kind is p.VAR_KEYWORD for p in parameters),
            type_vocab_size=types.num_embeddings if types else 0 if model_type else None,
            vocab_size=getattr(config, "vocab_size", None),
            position_origin=origin,
            max_positions=positions.num_embeddings - origin if positions else None,
            is_encoder_decoder=bool(getattr(config, "is_encoder_decoder", False)),
            causal=causal,
            attention=getattr(config, "_attn_implementation", None),
            dtype=str(dtype).removeprefix("torch."),
            decoder_start_id=getattr(config, "decoder_start_token_id", None),
            bigbird=(config.block_size, config.num_random_blocks) if sparse else None,
            packing=packing_of(model, traits, causal),
        )


def _unwrap(model: Any) -> Any:
    while True:
        if isinstance(model, (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)):
            model = model.module
        elif "_orig_mod" in model._modules:
            model = model._orig_mod
        elif type(model).__module__.startswith("peft."):
            model = model.get_base_model()
        else:
            return model
