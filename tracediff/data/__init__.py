"""The user's data: samples to feed, how pictures are preprocessed, and saved traces."""
