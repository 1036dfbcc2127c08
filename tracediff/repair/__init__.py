"""The `fix` command: repair a QDQ model, and prove the repair by running it."""
