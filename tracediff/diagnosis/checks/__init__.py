"""The `check` command: hazards that one model shows by itself."""
