"""One small reader for each toolchain. A reader lists raw entries and hints, and never sees the model."""
