"""`apply` and `live` on an `IterableDataset`. All that leans on the internals of its iterables is here."""
