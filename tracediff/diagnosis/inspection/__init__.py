"""The `inspect` command: what one trace shows by itself."""
