"""What each quantizer's rounding costs a model that has few results, such as two logits.

The diagnosis measures impact on a few samples. That settles it where the outputs hold many values, but with
few it is a lottery. Here each rounding is added to the float run on every sample.
"""

from collections import defaultdict

import numpy as np

from tracediff.diff.gauges import Gauge
from tracediff.graph.surgery import error_name, injected
from tracediff.metrics import noise, snr_db
from tracediff.progress import track
from tracediff.repair.fitting import rounded
from tracediff.repair.patient import Patient
from tracediff.repair.plan import Plan
from tracediff.runners.options import RunOptions
from tracediff.runners.session import Session

_FULL_SAMPLES = 4
_FINALISTS = 32  # only these are measured on the other samples


def rounding_noise(patient: Patient, plan: Plan, gauges: list[Gauge], samples: list[int]) -> dict[str, float]:
    """By float tensor, as a share of the signal's energy. `samples` has the worst first."""
    reference, computed = patient.reference, patient.float_model.topology.producers
    firsts = {patient.label(group): group[0] for group in patient.groups if group in patient.demands}
    grids = {name: grid for name, q in firsts.items() if name in reference.names and (grid := plan.grid(q))}
    outputs = list(dict.fromkeys(gauge.tensor for gauge in gauges))
    read = reference.reader([*grids, *outputs])
    zeros = {
        name: np.zeros((), values.dtype)
        for name, values in read(0).items()
        if name in grids and name in computed
    }
    model = injected(patient.float_model, {name: zero.dtype for name, zero in zeros.items()}, outputs)
    session = Session(model, RunOptions(custom_ops=patient.options.custom_ops))
    sums = defaultdict[str, np.ndarray](lambda: np.zeros((len(gauges), 2)))

    def total(name: str) -> float:
        return sum(noise(snr_db(*energies)) for energies in sums[name])

    names = list(grids)
    for done, sample in enumerate(track(samples, "Measuring rounding")):
        if done == _FULL_SAMPLES:
            names = sorted(names, key=total, reverse=True)[:_FINALISTS]
        exact = read(sample)
        feed = reference.feed(sample) | {error_name(name): zero for name, zero in zeros.items()}
        for name in names:
            gain = patient.gain(firsts[name].source, exact[name])
            held = (rounded(exact[name] * gain, grids[name]) / gain).astype(exact[name].dtype)
            found = session.run(
                feed | ({error_name(name): held - exact[name]} if name in zeros else {name: held})
            )
            sums[name] += [gauge.read(exact[gauge.tensor], found[gauge.tensor]) for gauge in gauges]
    return {name: total(name) for name in names}
