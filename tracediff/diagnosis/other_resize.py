"""Where tracediff resized an image for the reference, try the other ways to resize it against the candidate."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from tracediff.backends.live import LiveTrace
from tracediff.base import thresholds
from tracediff.base.arrays import Array
from tracediff.base.errors import TracediffError, warn
from tracediff.base.metrics import snr_between
from tracediff.data.inputs.resize import list_resizes
from tracediff.measure.paired_traces import PairedTraces


@dataclass(frozen=True)
class OtherResize:
    tensor: str  # that shows it: the input, or else the first layer
    resize: str  # as --resize takes it
    snr_db: float  # there, as the reference was run
    better_snr_db: float  # and with this resize


def find_other_resize(
    paired: PairedTraces, source: str, first_layer: str | None, sample: int
) -> OtherResize | None:
    """Find a resize of the image at the input `source` that fits the candidate clearly better, and warn of it."""
    reference, model = paired.sides.reference, paired.float_model
    if not (isinstance(reference, LiveTrace) and reference.inputs.has_image(sample)):
        return None
    tensor = source if source in paired.setup.pairs else first_layer if model else None
    values = paired.read(tensor, sample) if tensor else None
    if isinstance(paired.sides.candidate, LiveTrace) or not (tensor and values):  # a model got the same image
        return None
    feed, observed = reference.feed(sample), values.unscaled
    run = model.compile_part([tensor], {}) if model and tensor != source else dict

    def measure(image: Array) -> float:
        expected = run(feed | {source: image})[tensor]
        return snr_between(expected.clip(observed.min(), observed.max()), observed)

    scores = {
        resize: measure(image)
        for resize, image in _resize_again(reference, source, sample)
        if image.shape == feed[source].shape
    }
    snr, best = measure(feed[source]), max(scores, key=scores.__getitem__, default=None)
    if best is None or not scores[best] >= max(snr + thresholds.BETTER_PAIR_DB, thresholds.POOR_DB):
        return None
    warn(
        "other-resize",
        f"The candidate's image was resized as by --resize {best}: {tensor} then agrees to {scores[best]:.0f} dB, "
        f"not {snr:.0f} dB. Add that flag.",
    )
    return OtherResize(tensor, best, snr, scores[best])


def _resize_again(reference: LiveTrace, source: str, sample: int) -> Iterator[tuple[str, Array]]:
    inputs = reference.inputs
    for resize in list_resizes(inputs.preprocessing.resize):
        other = replace(inputs, preprocessing=replace(inputs.preprocessing, resize=resize))
        with suppress(TracediffError):  # such as a long strip, which torchvision's way makes too large
            yield resize, other.feed(sample, reference.specs)[source]
