"""What each quantizer's rounding costs a model that has few results, such as two logits.

The diagnosis measures impact on a few samples. That settles it where the outputs hold many values, but with
few it is a lottery. Here each rounding is added to the float run on every sample.
"""

from collections import defaultdict

import numpy as np

from tracediff.diff.output_metrics import OutputMetric
from tracediff.graph.rewrite import add_error_inputs, error_name
from tracediff.numerics.metrics import noise, snr_db
from tracediff.repair.analysis import QdqAnalysis
from tracediff.repair.choose_params import round_to_params
from tracediff.repair.plan import Plan
from tracediff.runners.options import RunOptions
from tracediff.runners.session import Session
from tracediff.support.progress import track

_FULL_SAMPLES = 4
_FINALISTS = 32  # only these are measured on the other samples


def measure_rounding_noise(
    analysis: QdqAnalysis, plan: Plan, metrics: list[OutputMetric], samples: list[int]
) -> dict[str, float]:
    """By float tensor, as a share of the signal's energy. `samples` has the worst first."""
    reference, computed = analysis.reference, analysis.float_model.topology.producers
    firsts = {analysis.label(group): group[0] for group in analysis.groups if group in analysis.calibration}
    grids = {name: grid for name, q in firsts.items() if name in reference.names and (grid := plan.grid(q))}
    outputs = list(dict.fromkeys(metric.tensor for metric in metrics))
    read = reference.reader([*grids, *outputs])
    zeros = {
        name: np.zeros((), values.dtype)
        for name, values in read(0).items()
        if name in grids and name in computed
    }
    model = add_error_inputs(
        analysis.float_model, {name: zero.dtype for name, zero in zeros.items()}, outputs
    )
    session = Session(model, RunOptions(custom_ops=analysis.options.custom_ops))
    sums = defaultdict[str, np.ndarray](lambda: np.zeros((len(metrics), 2)))

    def total(name: str) -> float:
        return sum(noise(snr_db(*energies)) for energies in sums[name])

    names = list(grids)
    for done, sample in enumerate(track(samples, "Measuring rounding")):
        if done == _FULL_SAMPLES:
            names = sorted(names, key=total, reverse=True)[:_FINALISTS]
        exact = read(sample)
        feed = reference.feed(sample) | {error_name(name): zero for name, zero in zeros.items()}
        for name in names:
            gain = analysis.gain(firsts[name].source, exact[name])
            held = (round_to_params(exact[name] * gain, grids[name]) / gain).astype(exact[name].dtype)
            found = session.run(
                feed | ({error_name(name): held - exact[name]} if name in zeros else {name: held})
            )
            sums[name] += [metric.read(exact[metric.tensor], found[metric.tensor]) for metric in metrics]
    return {name: total(name) for name in names}
