"""Load a model, read its quantization, and rewrite its graph."""
