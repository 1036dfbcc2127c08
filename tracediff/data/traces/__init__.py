"""The Trace, which is named tensors sample by sample, and its folder format."""
