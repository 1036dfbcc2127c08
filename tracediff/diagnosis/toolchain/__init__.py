"""Compare with what the user's own toolchain builds."""
