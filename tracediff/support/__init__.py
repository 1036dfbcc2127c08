"""Helpers that know nothing of models: array files, memory, progress, JSON and safe writes."""
