"""Find the layers to blame: their shares of the error, the proof by a run, and the remedies that were tried."""
