"""The remedies that keep layers in their types. Each gives a Plan for one part, empty if it does not apply."""

from functools import partial

from tracediff.repair import chains, constants, equalizing, kernels, ranges, weights
from tracediff.repair.analysis import Analysis, LayerParts
from tracediff.repair.plan import Change, Method, Plan, join_plans

WORTH_A_RUN_DB = 1.0  # a gain on the changed tensor itself

_RANGE_CAUSES = ("clipping", "coarse")
_FLOAT16_CAUSES = ("overflow", "operator", "mask")
_WEIGHT_CAUSES = ("weights", "dead", "gain")
_for_ranges = partial(Method, parts="groups", causes=_RANGE_CAUSES, is_local=True)
# With a lower bar on the whole model, ranges shrink to fit the search samples, and clip the others.
_refit = partial(_for_ranges, stage=6, least_db=WORTH_A_RUN_DB)
_requantize = partial(
    Method,
    "requantize weights",
    causes=_WEIGHT_CAUSES,
    is_local=True,
    stage=1,
    least_db=WORTH_A_RUN_DB,
    settings={"per_channel": True},
)
_narrow = partial(
    Method,
    "7-bit weights",
    causes=("kernel",),
    stage=1,
    price_db=1.0,
    settings={"per_channel": True, "reduce_range": True},
)
_equalize = partial(Method, causes=("coarse",), is_local=True, least_db=WORTH_A_RUN_DB, settings=None)

FUSE_CHAINS = Method(
    "fuse chains",
    partial(chains.fuse_chain, is_after_conv=False),
    "groups",
    stage=2,
    needs_float=True,
)
FUSE_INTO_CONV = Method(
    "fuse into Conv",
    partial(chains.fuse_chain, is_after_conv=True),
    "groups",
    stage=7,
    price_db=1.5,
    needs_float=True,
    caveat="onnxruntime's CPU provider does not fuse these, and runs each such Conv in float",
)
CENTRE_OUTPUTS = Method("correct last bias", settings=None)

# Of two that help alike, the earlier is kept. A new remedy is one function and one row.
REMEDIES = (
    _for_ranges("reconcile scales", ranges.reconcile, causes=(*_RANGE_CAUSES, "gain", "offset")),
    Method("mild mask", ranges.exclude_mask, "groups", causes=("mask",), mends_damage=True),
    Method("mild mask", constants.soften_float16_mask, causes=_FLOAT16_CAUSES, stage=0, settings=None),
    Method("larger epsilon", constants.raise_epsilon, causes=_FLOAT16_CAUSES, stage=0, settings=None),
    _requantize(weights.restore_weights, mends_damage=True),
    _requantize(kernels.scale_channels, "layers"),
    Method("restore bias", weights.restore_bias, causes=("offset",), is_local=True, mends_damage=True),
    _refit("refit range", partial(ranges.refit, is_tight=False), mends_damage=True),
    _refit("tighten range", partial(ranges.refit, is_tight=True)),
    _narrow(weights.narrow_weights),
    _narrow(kernels.narrow_kernel, "layers"),
    FUSE_CHAINS,
    FUSE_INTO_CONV,
    _equalize("equalize channels", partial(equalizing.equalize, is_folded=True), "groups", stage=3),
    _equalize(
        "smooth outliers", partial(equalizing.equalize, is_folded=False), "groups", stage=4, needs_float=True
    ),
    _equalize("smooth outliers", kernels.smooth_kernel, "layers", stage=4),
    Method(
        "8-bit depthwise weights", partial(weights.widen_weights, is_depthwise=True), stage=5, settings=None
    ),
    Method(
        "8-bit weights",
        partial(weights.widen_weights, is_depthwise=False),
        stage=5,
        settings={"reduce_range": False},
        caveat="these can saturate on an x86 CPU without VNNI, so run fix there if you deploy on one",
    ),
    Method(
        "smaller blocks",
        kernels.halve_blocks,
        "layers",
        stage=5,
        caveat="each block's scale adds to the file",
    ),
    Method("correct bias", weights.correct_bias, stage=8, settings=None),
)


def propose(
    analysis: Analysis,
    plan: Plan,
    method: Method,
    parts: LayerParts,
    least_db: float,
    cause: str | None = None,
) -> Change:
    """Each part builds on the changes to those before it, since two may change one node's weights."""
    plans = {}
    for part in getattr(parts, method.parts):
        if found := method.propose(analysis, plan, part, least_db):
            plans[part], plan = found, plan | found
    return Change(
        (method,), tuple(dict.fromkeys(map(analysis.label, plans))), join_plans(plans.values()), cause
    )
