"""Have the user's own toolchain build and run a model."""
