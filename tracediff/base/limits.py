"""The largest inputs that are accepted. docs/inputs.md states them."""

MOST_SAMPLES = 100_000  # random ones, or from one stack or generator
MOST_PIXELS = 8192 * 8192  # of an image once it is resized
MOST_UNPACKED_BYTES = 2 << 30  # of a compressed array, or a random one
DEEPEST_JSON = 100
