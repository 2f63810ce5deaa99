"""Collators: they pad rows and make tensors."""
