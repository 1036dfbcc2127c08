"""Experiments that measure what a layer's error costs, and what a remedy would gain."""
