"""Shared by the tests and the doctests."""

import datasets
import pytest
from hypothesis import HealthCheck, settings
from support import plain_tokenizer

settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=60, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
datasets.disable_progress_bars()


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(Dataset=datasets.Dataset, tokenizer=plain_tokenizer())
