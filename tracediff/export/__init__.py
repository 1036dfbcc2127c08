"""Write settings for a quantizer, from a comparison or a repair."""

from tracediff.export.loading import load_settings

__all__ = ["load_settings"]
