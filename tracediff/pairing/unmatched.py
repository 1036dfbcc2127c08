"""A tensor that was left out of a comparison. It has its own module so that `show` needs no runtime."""

from dataclasses import dataclass

HELPER = "a scale, zero point or code that the quantizer added"


@dataclass(frozen=True)
class Unmatched:
    tensor: str
    side: str  # reference or candidate
    reason: str
