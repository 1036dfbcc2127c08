"""Users' names as safe text, and numbers as they are shown everywhere."""

SORTS = ("blame", "snr", "cosine", "mae", "graph")
RANKED_BY = {"blame": "blame", "drop": "drop in SNR", "snr": "SNR", "baseline": "regression"}
LEGEND = {
    "SNR": "all the error so far",
    "baseline": "the baseline's SNR",
    "own": "what the layer adds",
    "impact": "what that alone leaves of the outputs",
    "share": "its part of the outputs' error",
}


def printable(text: str) -> str:
    """Spell out control characters, which in a name could steer a terminal or break a row."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def decibels(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}"


def number(value: float | None, spec: str) -> str:
    return "-" if value is None else format(value, spec)
