"""Remedies for the range of a group of quantizers."""

from tracediff.numerics.levels import QuantParams
from tracediff.numerics.masks import MASK_LEVEL
from tracediff.numerics.metrics import noise
from tracediff.repair.analysis import Analysis
from tracediff.repair.calibration import INTEGER_TYPES, CalibrationData
from tracediff.repair.constants import soften_mask
from tracediff.repair.plan import Plan, join_plans
from tracediff.repair.quantizers import Group


def _current_params(plan: Plan, group: Group) -> list[tuple[QuantParams, QuantParams]]:
    """List the parameters that each quantizer is now written and read with; none once it is in float."""
    return [(params, plan.params.get(q) or q.read) for q in group if (params := plan.params_of(q))]


def refit(analysis: Analysis, plan: Plan, group: Group, least_db: float, is_tight: bool) -> Plan:
    data, now = analysis.calibration.get(group), _current_params(plan, group)
    if data is None or not now or now[0][0].dtype not in INTEGER_TYPES:
        return Plan()
    if now[0][0].dtype != group[0].written.dtype or group[0] in plan.gains:
        return Plan()  # it was fitted when it moved to 16 bits, or got its gains

    def fit(values: CalibrationData) -> QuantParams:
        return (values.fit_tight if is_tight else values.fit_wide)(now[0][0].dtype, analysis.rules)

    params, bounds = fit(data), analysis.folded_bounds(group[0])
    low, high = now[0][1].limits or bounds
    lost_activation = low < bounds[0] - (params.step or 0) or high > bounds[1] + (high - low) / 10
    # A range flatters the samples that it was fitted to, so each half is tried on the other.
    error = sum(other.error(fit(half)) for half, other in data.halves) if data.halves else data.error(params)
    if not lost_activation and error >= noise(least_db) * max(data.error(*pair) for pair in now):
        return Plan()
    return Plan(dict.fromkeys(group, params))


def reconcile(analysis: Analysis, plan: Plan, group: Group, least_db: float) -> Plan:
    """Where the quantizers of a group disagree, give all of them the best scale that any has."""
    data, now = analysis.calibration.get(group), _current_params(plan, group)
    options = [params for pair in now for params in pair]
    if all(params.is_same(options[0]) for params in options) or len({params.dtype for params in options}) > 1:
        return Plan()
    best = min(options, key=data.error) if data else options[0]
    if data and data.error(best) >= noise(least_db) * max(data.error(*pair) for pair in now):
        return Plan()
    return Plan(dict.fromkeys(group, best))


def exclude_mask(analysis: Analysis, plan: Plan, group: Group, least_db: float) -> Plan:
    """Fit a range that a mask has stretched to the other values, and make the mask as mild."""
    now, data = plan.params_of(group[0]), analysis.calibration.get(group)
    if not (now and now.limits and data) or now.limits[0] > MASK_LEVEL or data.low < now.limits[0] / 2:
        return Plan()
    writers = (node for q in group for node in q.find_producers(analysis.topology))
    softened = join_plans(soften_mask(analysis, plan, node, least_db) for node in writers)
    return softened | Plan(dict.fromkeys(group, data.fit_wide(now.dtype, analysis.rules)))
