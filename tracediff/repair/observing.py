"""Run the float model once, for the values of each quantizer and the input channels of each linear layer."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tracediff.diff.setup import Sides
from tracediff.graph.topology import Topology
from tracediff.numerics.metrics import by_channel
from tracediff.repair.calibration import ChannelData, QuantileSketch
from tracediff.support.arrays import Array


class Probe(NamedTuple):
    """A tensor to observe."""

    name: str | None  # in the float model, if it has one there
    units: str  # the candidate's tensor, whose equalization gain applies


@dataclass(frozen=True)
class Observations:
    sketches: defaultdict[Probe, QuantileSketch]
    channels: dict[Probe, ChannelData]


def observe(
    sides: Sides,
    samples: Sequence[int],
    rounded: Collection[Probe],
    channel_axes: Mapping[Probe, int],
    gains: Mapping[str, Array],
    topology: Topology,
) -> Observations:
    """The `gains` and the `topology` are the candidate's."""
    found = Observations(defaultdict(QuantileSketch), {})
    probes, traced = defaultdict[str, list[Probe]](list), set(sides.reference.names)
    for probe in dict.fromkeys([*rounded, *channel_axes]):
        if probe.name and probe.name in traced:
            probes[probe.name].append(probe)
    stream = sides.reference.stream(list(probes), sides.options.max_memory, "Calibrating", samples)
    for _, chunk, tensors in stream:
        for probe, values in ((probe, tensors[name]) for name in chunk for probe in probes[name]):
            if probe.units in gains:
                values = _scale_channels(values, gains[probe.units], topology.channel_axis(probe.units))
            if probe in rounded:
                found.sketches[probe].add(values)
            if probe in channel_axes and values.size:
                found.channels.setdefault(probe, ChannelData()).add(by_channel(values, channel_axes[probe]))
    return found


def _scale_channels(values: Array, gain: Array, axis: int) -> Array:
    axis %= max(values.ndim, 1)
    if values.shape[axis : axis + 1] != gain.shape:
        return values
    return values * gain.reshape(-1, *[1] * (values.ndim - axis - 1))
