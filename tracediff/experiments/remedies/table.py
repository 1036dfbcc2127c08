"""The remedies that `compare` and `fix` try. A new one is one function and one row."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from tracediff.experiments.layers import Layers
from tracediff.experiments.parts import Operator
from tracediff.experiments.plan import Plan, join_plans
from tracediff.experiments.remedies import chains, equalizing, ranges, weights

WORTH_A_RUN_DB = 1.0  # a gain on the changed tensor itself


@dataclass(frozen=True, eq=False)
class Remedy:
    """One way to change a model."""

    name: str
    # Takes the Layers, the plan so far, one of the `parts`, and the least gain on that part that is worth a run.
    propose: Callable[[Any, Plan, Any, float], Plan] = lambda *_: Plan()
    parts: Literal["operators", "scales", "calibrated", "layers"] = "operators"  # each has a `Layers.list_`
    causes: tuple[str, ...] = ()  # that it suits
    advice: str = (
        ""  # how to do it in a quantizer, with {} for the place. `compare` tries those that have one.
    )
    # The rest is for the search of `fix`.
    is_local: bool = False  # it is tried on each suspect; otherwise always on the whole model
    mends_damage: bool = False  # it is tried at once on every tensor that it improves plainly
    stage: int | None = None  # when it is tried on the whole model; remedies of one stage are rivals
    least_db: float = 0.0  # the gain that it then asks of each tensor
    needs_float: bool = False  # so an integer-only NPU cannot use it, and --max-float 0 forbids it
    price_db: float = 0.0  # what it has to gain at the outputs, to be worth the precision that it gives up
    caveat: str = ""  # what else it costs. Such a remedy is not tried on a model that is good.


@dataclass(frozen=True, eq=False)
class Change:
    """A plan, with the remedies that proposed it."""

    remedies: tuple[Remedy, ...]
    tensors: tuple[str, ...]  # that it is aimed at
    plan: Plan
    cause: str | None = None

    @property
    def name(self) -> str:
        return " + ".join(remedy.name for remedy in self.remedies)

    @property
    def needs_float(self) -> bool:
        return any(remedy.needs_float for remedy in self.remedies)


_RANGE_CAUSES = ("clipping", "coarse")
_FLOAT16_CAUSES = ("overflow", "operator", "mask")
_for_ranges = partial(Remedy, parts="calibrated", causes=_RANGE_CAUSES, is_local=True)
# With a lower bar on the whole model, ranges shrink to fit the search samples, and clip the others.
_refit = partial(_for_ranges, stage=6, least_db=WORTH_A_RUN_DB)
_equalize = partial(Remedy, causes=("coarse",), is_local=True, least_db=WORTH_A_RUN_DB)

REFIT = _refit(
    "refit range",
    partial(ranges.refit, is_tight=False),
    advice="Calibrate {} on these inputs, with min-max",
    mends_damage=True,
)
USE_16_BITS = Remedy("use 16 bits", ranges.widen, "scales", ("coarse",), "Use 16 bits for {}")
FUSE_CHAINS = Remedy(
    "fuse chains", partial(chains.fuse_chain, is_after_conv=False), "scales", stage=2, needs_float=True
)
FUSE_INTO_CONV = Remedy(
    "fuse into Conv",
    partial(chains.fuse_chain, is_after_conv=True),
    "scales",
    stage=7,
    needs_float=True,
)
DECODE_IN_FLOAT = Remedy(
    "decode in float",
    chains.decode_in_float,
    "layers",
    _RANGE_CAUSES,
    "Keep the {} after the last trained weights in float",
    stage=2,
    needs_float=True,
)
SPLIT_OUTPUT = Remedy(
    "split output",
    chains.split_concat,
    "layers",
    _RANGE_CAUSES,
    "Drop the Concat that gives {}, and join its parts in your program",
    stage=2,
)

# These keep layers in their types. Of two that help alike, the earlier is kept.
REMEDIES = (
    _for_ranges("reconcile scales", ranges.reconcile, causes=(*_RANGE_CAUSES, "gain", "offset")),
    Remedy("mild mask", ranges.exclude_mask, "calibrated", ("mask",), mends_damage=True),
    Remedy("mild mask", ranges.soften_float16_mask, causes=_FLOAT16_CAUSES, stage=0),
    Remedy("larger epsilon", ranges.raise_epsilon, causes=_FLOAT16_CAUSES, stage=0),
    Remedy(
        "requantize weights",
        weights.restore_weights,
        causes=("weights", "dead", "gain"),
        advice="Quantize {} again",
        is_local=True,
        mends_damage=True,
        stage=1,
        least_db=WORTH_A_RUN_DB,
    ),
    Remedy("restore bias", weights.restore_bias, causes=("offset",), is_local=True, mends_damage=True),
    REFIT,
    _refit(
        "tighten range",
        partial(ranges.refit, is_tight=True),
        advice="Calibrate {} on these inputs, for the least squared error",
    ),
    Remedy(
        "7-bit weights",
        weights.narrow_weights,
        "operators",
        ("kernel",),
        "Give {} 7 bits",
        stage=1,
        price_db=1.0,
    ),
    Remedy(
        "unrounded input",
        weights.stop_rounding_blocks,
        "layers",
        ("coarse",),
        "Set accuracy_level to 0 for {}",
        is_local=True,
        stage=1,
    ),
    DECODE_IN_FLOAT,
    SPLIT_OUTPUT,
    FUSE_CHAINS,
    FUSE_INTO_CONV,
    _equalize("equalize channels", partial(equalizing.equalize, is_folded=True), "scales", stage=3),
    _equalize(
        "smooth outliers", partial(equalizing.equalize, is_folded=False), "scales", stage=4, needs_float=True
    ),
    _equalize("smooth outliers", equalizing.smooth_input, stage=4),
    Remedy("8-bit depthwise weights", partial(weights.widen_weights, is_depthwise=True), stage=5),
    Remedy(
        "8-bit weights",
        partial(weights.widen_weights, is_depthwise=False),
        stage=5,
        caveat="these can saturate on an x86 CPU without VNNI, so run fix there if you deploy on one",
    ),
    Remedy("smaller blocks", weights.halve_blocks, stage=5, caveat="each block's scale adds to the file"),
    Remedy("correct bias", weights.correct_bias, stage=8),
)
# These give layers more bits, the mildest first. Taking them from the float model comes after all of them.
MOVES = (
    Remedy("move to 8 bits", weights.give_8_bits, "operators", ("weights",), "Give {} 8 bits"),
    Remedy("move to 16 bits", partial(ranges.widen, is_refitted=True), "calibrated"),
    Remedy("compute in float", partial(weights.stop_rounding_input, dtype="int8"), needs_float=True),
    Remedy(
        "compute in float, with 16-bit weights",
        partial(weights.stop_rounding_input, dtype="int16"),
        needs_float=True,
    ),
)
ADVISED = tuple(remedy for remedy in (USE_16_BITS, *REMEDIES, *MOVES) if remedy.advice)


def propose(
    layers: Layers, plan: Plan, remedy: Remedy, scope: Collection[str] | None, least_db: float
) -> Change:
    """Propose a remedy for the layers in `scope`, or for all. Each part builds on the changes to those before it."""
    plans, labels = [], dict[str, None]()
    for part in getattr(layers, f"list_{remedy.parts}")(scope):
        is_open = not (isinstance(part, Operator) and layers.is_replaced(plan, part))
        if is_open and (proposed := remedy.propose(layers, plan, part, least_db)):
            name = (
                part if isinstance(part, str) else part.name if isinstance(part, Operator) else part[0].tensor
            )
            labels[layers.label(name)], plan = None, plan | proposed
            plans.append(proposed)
    return Change((remedy,), tuple(labels), join_plans(plans))


def join_changes(changes: Iterable[Change]) -> Change:
    """Join changes. Where two edit the same thing, the later counts."""
    made = [change for change in changes if change.plan]
    remedies = {remedy.name: remedy for change in made for remedy in change.remedies}
    tensors = dict.fromkeys(name for change in made for name in change.tensors)
    causes = dict.fromkeys(change.cause for change in made if change.cause)
    joined = Change(tuple(remedies.values()), tuple(tensors), join_plans(change.plan for change in made))
    return replace(joined, cause=", ".join(causes) or None)
