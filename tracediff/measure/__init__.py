"""Pair two traces, read them side by side, and sum each layer's accumulated and own error."""
