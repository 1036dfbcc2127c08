"""Users' names as safe text, and numbers as they are shown everywhere."""

from tracediff.base.thresholds import OK_DB, SURELY_OK_DB

SORTS = ("blame", "snr", "cosine", "mae", "graph")
RANKED_BY = {"blame": "blame", "drop": "drop in SNR", "snr": "SNR", "baseline": "regression"}
LEGEND = {
    "SNR": "the tensor against the reference's, with all the error so far",
    "baseline": "the baseline's SNR",
    "own": "the SNR with only the error that this layer adds",
    "impact": "the outputs' SNR if no other layer had any error",
    "share": "its part of the outputs' error",
    "cosine": "1 is identical",
    "MAE": "the mean absolute error",
}
SNR_MEANING = (
    "SNR (signal-to-noise ratio) says how close the candidate is to the reference: "
    f"{SURELY_OK_DB:.0f} dB or more is good ({10 ** (-SURELY_OK_DB / 20):.0%} error), {OK_DB:.0f} dB is borderline, "
    "at 0 dB the error is as large as the signal, and 200 dB means identical."
)
# The columns that hold words, and so are aligned left.
WORDS = (
    "output",
    "tensor",
    "module",
    "op",
    "cause",
    "shape",
    "kind",
    "agreement",
    "remedy",
    "figures",
    "setting",
)


def printable(text: str, kept: str = "") -> str:
    """Spell out control characters, which in a name could steer a terminal or break a row."""
    return "".join(c if c.isprintable() or c in kept else c.encode("unicode_escape").decode() for c in text)


def decibels(value: float | None) -> str:
    return "-" if value is None else f"{value:z.1f}"


def number(value: float | None, spec: str) -> str:
    return "-" if value is None else format(value, spec)
