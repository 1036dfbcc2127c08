"""Find the layers that only carry a model's state. Their rounding is slight in one step, and repeats at every one."""

from collections.abc import Sequence

import numpy as np

from tracediff.diagnosis.causes.catalogue import COARSE, LayerCause
from tracediff.graph.ops import LINEAR_OPS
from tracediff.measure.paired_traces import PairedTraces
from tracediff.measure.setup import ComparisonSetup

ROUNDED_STATE = COARSE.narrow(
    "state",
    "Give the state 16 bits, or keep it in float. Where its parts differ in size, give each a tensor of its own.",
    meaning="the state is rounded at every step, and so the model loses its memory",
)

_COMPUTES = LINEAR_OPS | {"LSTM", "GRU", "RNN", "Sigmoid", "Tanh", "Softmax"}


def find_state_layers(paired: PairedTraces) -> dict[str, tuple[str, str]]:
    """Find the layers that carry a state, each with that state's output and input."""
    setup, stream = paired.setup, paired.sides.stream
    pairs = (pair for pair in stream.pairs.items() if setup.pairs.keys() >= set(pair)) if stream else ()
    return {name: pair for pair in pairs for name in _list_carriers(setup, *pair)}


def _list_carriers(setup: ComparisonSetup, output: str, name: str) -> list[str]:
    """List the layers that hand the state on from its input `name`, and to its `output`."""

    def carries(layer: str) -> bool:
        return not any(node.op in _COMPUTES for node in setup.computing_nodes(layer))

    before, after = [output], [name]
    for layer in before:
        before += [n for n in setup.sources[layer] if carries(layer) and n in setup.pairs and n not in before]
    for layer in after:
        after += [
            n
            for n in setup.readers[layer]
            if carries(n) and n not in after and _is_ahead(setup, n, after, before)
        ]
    return list(dict.fromkeys([output, name, *filter(carries, before), *after]))


def _is_ahead(setup: ComparisonSetup, layer: str, carriers: Sequence[str], before: Sequence[str]) -> bool:
    """Whether the layer reads nothing but the state, or leads straight to the new one."""
    return layer in before or set(setup.sources[layer]) <= set(carriers)


def explain_state(paired: PairedTraces, output: str, name: str, samples: Sequence[int]) -> LayerCause:
    new = np.concatenate([np.ravel(values.reference) for n in samples if (values := paired.read(output, n))])
    old = np.concatenate([np.ravel(paired.feed(sample)[name]) for sample in samples])
    params = paired.declared_params(output) or paired.declared_params(name)
    if params is None or new.shape != old.shape:
        return LayerCause(
            ROUNDED_STATE, f"The state {output} feeds {name}, so each step's error is handed on."
        )
    step, changes = float(np.max(params.scale)), np.abs(new - old)
    return LayerCause(
        ROUNDED_STATE,
        f"All values of the state {output} share one scale, with a step of {step:.3g}. They reach "
        f"{np.abs(new).max():.3g}, but half are under {np.median(np.abs(new)):.2g}, and "
        f"{np.mean(changes < step / 2):.0%} of their changes from one step to the next are too small to be kept.",
    )
