"""Named tensors, sample by sample: the Trace, its folder format, and vendors' dumps."""
