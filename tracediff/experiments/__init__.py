"""Change the candidate, run it, score it. `compare` and `fix` both do so through this package."""
