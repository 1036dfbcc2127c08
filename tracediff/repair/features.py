"""Find wider tensors to measure, where the outputs have too few values to tell a gain from luck."""

from tracediff.measure.paired_traces import PairedTraces

_FEW_VALUES = 512  # in all search samples; more give an SNR within half a decibel
_WIDER = 4


def find_features(paired: PairedTraces, sample_count: int) -> list[str]:
    """Find the last tensor before each output that is much wider than it, such as a classifier's pooled features."""
    setup = paired.setup

    def count_values(name: str) -> int:
        return paired.load(name, 0).read_stored(name)[0].size

    judged = [name for name in setup.judge.tensors if name in setup.types]
    if (count := sum(map(count_values, judged))) * sample_count >= _FEW_VALUES:
        return []
    real = {name for name, types in setup.types.items() if types[1].kind == "f"} & setup.cuts
    found = []
    for name in judged:
        while len(sources := real.intersection(setup.sources[name])) == 1:
            (name,) = sources
            is_comparable = name not in {*setup.rescaled, *setup.reshaped, *setup.topology.inputs}
            if is_comparable and count_values(name) >= _WIDER * count:
                found.append(name)
                break
    return list(dict.fromkeys(found))
