"""Run a model, giving a live Trace."""
