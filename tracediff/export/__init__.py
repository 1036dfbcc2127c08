"""Write settings for a quantizer, from a comparison or a repair."""
