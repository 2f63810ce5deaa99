"""Fast, exact data preparation and collators for training language models with Hugging Face tools."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hfcollate.applying import apply as apply
    from hfcollate.collators.base import Collator as Collator
    from hfcollate.collators.bigbird import DataCollatorForBigBird as DataCollatorForBigBird
    from hfcollate.collators.block_plan import BlockPlan as BlockPlan
    from hfcollate.collators.causal import DataCollatorForCausalLM as DataCollatorForCausalLM
    from hfcollate.collators.dialogue import DataCollatorForDialogue as DataCollatorForDialogue
    from hfcollate.collators.masked import DataCollatorForMaskedLM as DataCollatorForMaskedLM
    from hfcollate.collators.replace_lm import DataCollatorForReplaceLM as DataCollatorForReplaceLM
    from hfcollate.explore.accounting import stats as stats
    from hfcollate.explore.checking import check as check
    from hfcollate.explore.scoring import perplexity as perplexity
    from hfcollate.explore.showing import show as show
    from hfcollate.steps.chat.step import TokenizeChat as TokenizeChat
    from hfcollate.steps.completion import TokenizeCompletion as TokenizeCompletion
    from hfcollate.steps.crop import Crop as Crop
    from hfcollate.steps.dialogue import Dialogue as Dialogue
    from hfcollate.steps.fill_in_middle import FillInMiddle as FillInMiddle
    from hfcollate.steps.fused import fuse as fuse
    from hfcollate.steps.mask import Mask as Mask
    from hfcollate.steps.pack import Pack as Pack
    from hfcollate.steps.replace_lm import ReplaceLMMask as ReplaceLMMask
    from hfcollate.steps.sentence_pairs import SentencePairs as SentencePairs
    from hfcollate.steps.span_corrupt import SpanCorrupt as SpanCorrupt
    from hfcollate.steps.swap_responses import SwapResponses as SwapResponses
    from hfcollate.steps.tokenize import Tokenize as Tokenize
    from hfcollate.steps.window import Window as Window
    from hfcollate.tally import DroppedDataWarning as DroppedDataWarning
    from hfcollate.views import live as live

# Each name is imported on first use, so that a worker which only runs steps never loads torch.
_MODULES = {
    "apply": "applying",
    "live": "views",
    "DroppedDataWarning": "tally",
    "Tokenize": "steps.tokenize",
    "TokenizeChat": "steps.chat.step",
    "TokenizeCompletion": "steps.completion",
    "Dialogue": "steps.dialogue",
    "SwapResponses": "steps.swap_responses",
    "Window": "steps.window",
    "Pack": "steps.pack",
    "Crop": "steps.crop",
    "SentencePairs": "steps.sentence_pairs",
    "Mask": "steps.mask",
    "ReplaceLMMask": "steps.replace_lm",
    "SpanCorrupt": "steps.span_corrupt",
    "FillInMiddle": "steps.fill_in_middle",
    "Collator": "collators.base",
    "DataCollatorForCausalLM": "collators.causal",
    "DataCollatorForMaskedLM": "collators.masked",
    "DataCollatorForReplaceLM": "collators.replace_lm",
    "DataCollatorForBigBird": "collators.bigbird",
    "BlockPlan": "collators.block_plan",
    "DataCollatorForDialogue": "collators.dialogue",
    "fuse": "steps.fused",
    "show": "explore.showing",
    "stats": "explore.accounting",
    "check": "explore.checking",
    "perplexity": "explore.scoring",
}

__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'hfcollate' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"hfcollate.{_MODULES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
