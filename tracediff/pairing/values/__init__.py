"""Pair stored values with the reference's tensors by comparing them: for dumps, hooks and renamed models."""
