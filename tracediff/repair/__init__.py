"""Repair a QDQ model, prove the repair by running it, and export the decision to quantizers."""
