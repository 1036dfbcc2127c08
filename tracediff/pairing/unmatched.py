"""A tensor that was left out of a comparison."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Unmatched:
    tensor: str
    side: str  # reference or candidate
    reason: str
