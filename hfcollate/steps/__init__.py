"""Batched `datasets.map` functions that do the work on tokens."""
