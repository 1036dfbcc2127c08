"""Open a dump against a float model or another trace: find its inputs, and the tensors that its names mean."""

import math
from collections import defaultdict
from collections.abc import Container, Iterable
from dataclasses import replace
from difflib import get_close_matches
from functools import partial
from itertools import islice, product

import numpy as np

from tracediff.backends.options import RunOptions, plain_options
from tracediff.backends.ort import OrtTrace
from tracediff.base import thresholds
from tracediff.base.arrays import Array, Shape, Tensors
from tracediff.base.errors import TracediffError, first_few, pluralize, warn
from tracediff.base.paths import name_folder
from tracediff.data.inputs.samples import Inputs
from tracediff.graph.model import InputSpec, Model
from tracediff.pairing.dumps.dump import Dump
from tracediff.pairing.dumps.map_csv import write_map
from tracediff.pairing.dumps.readers.generic import warn_of_unread
from tracediff.pairing.dumps.traces import MatchedDump, RawDump
from tracediff.pairing.values.alignment import Alignment, Clues
from tracediff.pairing.values.decoder import Decoder, Decoding, list_decodings, read_arrays
from tracediff.pairing.values.entries import Entry, NameIndex, is_parameter, looks_numeric
from tracediff.pairing.values.matcher import Matcher
from tracediff.pairing.values.reference import SampledReference

_MOST_TRIED = 4  # ways to read a dump's copy of the inputs
_WRITES_BATCHES = ("vitis", "vitis-pytorch", "decent")
_WRITES_IDLE_ENGINES = ("vart",)


def find_dumped_inputs(model: Model, dumps: Iterable[Dump], options: RunOptions) -> Inputs | None:
    """Read the inputs that a dump holds, in the way under which its other tensors best match the model's."""

    def confirmation_db(dump: Dump, inputs: Inputs) -> float:
        reference = run_reference(model, inputs, options)
        return match_by_name(dump, reference, Decoder(reference)).confirmation_db

    for dump in dumps:
        if dump.kind in _WRITES_BATCHES and not any(map(_has_open_size, model.inputs)):
            dump = _fit_frames(dump, run_reference(model, None, options))
        if ways := _list_dumped_inputs(dump, model):
            return max(ways, key=partial(confirmation_db, dump)) if len(ways) > 1 else ways[0]
    return None


def run_reference(model: Model, inputs: Inputs | None, options: RunOptions) -> SampledReference:
    """Run the float model on `inputs`, or with none only for its shapes."""
    trace = OrtTrace(model, inputs or _make_blank_inputs(model), plain_options(options))
    return SampledReference(trace, model, options, has_values=inputs is not None)


def open_matched(dump: Dump, reference: SampledReference, with_graph: bool = False) -> MatchedDump:
    dump, path = _fit_frames(dump, reference), dump.folder.path
    check_sample_count(dump, reference)
    decoder = Decoder(reference)
    clues = match_by_name(dump, reference, decoder)
    match = Matcher(Alignment(list(dump.entries.values()), reference, decoder, clues)).run()
    trace = MatchedDump(dump, reference, match, with_graph)
    write_requested_map(trace)
    _warn_of_unread_tensors(dump, reference.names, trace.names)
    if not trace.names:
        raise TracediffError(
            f"No tensors could be paired. The reference has {first_few(reference.shapes, 3)}; {path} has "
            f"{first_few((f'{name} ({reason})' for name, reason in trace.info.unpaired.items()), 2)}. "
            + " ".join([*(record.message for record in dump.warnings), ""])
            + "Check that the dump comes from this model and these inputs, or pair them with --map."
        )
    return trace


def check_sample_count(dump: Dump, reference: SampledReference) -> None:
    given, path = reference.trace.samples, dump.folder.path
    if reference.has_values and len(given) != len(dump.samples):
        raise TracediffError(
            f"The dump {path} holds {pluralize(len(dump.samples), 'sample')} ({first_few(dump.samples, 3)}), "
            f"but it is compared on {pluralize(len(given), 'sample')} ({first_few(given, 3)}). "
            "Give just the inputs that the dump was made from, in the same order."
        )


def write_requested_map(trace: RawDump | MatchedDump) -> None:
    if path := trace.dump.folder.options.write_map:
        write_map(path, trace.map_rows())


def _list_dumped_inputs(dump: Dump, model: Model) -> list[Inputs]:
    """List the ways to read the dump's copy of the inputs, the likeliest first; none if it has no usable copy."""
    names = NameIndex(model.topology.activations)
    choices, entries = [], [entry for entry in dump.entries.values() if not entry.refusal]
    for spec in model.inputs:
        named = [entry for entry in entries if spec.name in names.meant_by(entry)]
        likely = [entry for entry in entries if entry.is_input and len(model.inputs) == 1]
        usable = {entry: ways for entry in named or likely if (ways := _decode_input(entry, spec))}
        if not usable or (len(usable) > 1 and not named):
            return []
        entry = min(usable, key=lambda entry: (entry.tensor is None, abs(entry.stage)))  # before any rounding
        choices.append([(spec, entry, decoding) for decoding, _ in usable[entry]])
    tried, samples = islice(product(*choices), _MOST_TRIED), range(len(dump.samples))
    feeds = ([partial(_read_feed, dump, sample, way) for sample in samples] for way in tried)
    return [Inputs(list(dump.samples), [{None: feed} for feed in by_sample]) for by_sample in feeds]


def _has_open_size(spec: InputSpec) -> bool:
    return spec.dtype is None or spec.shape is None or None in spec.shape[1:]


def _make_blank_inputs(model: Model) -> Inputs:
    """Make one sample of zeros, which serves only to find the tensors' shapes."""
    feed: dict[str | None, Array] = {}
    for spec in model.inputs:
        if _has_open_size(spec):
            raise TracediffError(
                f"The dump does not hold the input {spec}, whose size is open, so the shapes of its tensors are "
                "unknown. Give the samples that it was made from, with -i."
            )
        feed[spec.name] = np.zeros([size or 1 for size in spec.shape or ()], spec.dtype)
    return Inputs(["blank"], [feed])


def _decode_input(entry: Entry, spec: InputSpec) -> list[tuple[Decoding, Array]]:
    ways = []
    for array in read_arrays(entry):
        for shape in _list_shapes(spec, entry.find_shape(array), array.size):
            ways += list_decodings(entry, [array], shape, spec.dtype or array.dtype)
    ways = [(decoding, values) for decoding, values in ways if not decoding.needs_scale]
    # Bytes that are codes could pass as narrow floats, so only the likeliest type counts.
    is_likeliest = not entry.file.is_raw or spec.dtype is None or spec.dtype.kind != "f"
    ways = [pair for pair in ways if is_likeliest or pair[0].dtype in (entry.dtypes[0], spec.dtype)]
    return sorted(ways, key=lambda pair: pair[0].layout != (entry.layout or "NCHW"))


def _list_shapes(spec: InputSpec, stated: Shape | None, size: int) -> list[Shape]:
    """List the shapes that the input may have, with its open sizes filled in from the file."""
    if spec.shape is None:
        return [stated or (size,)]
    if None not in spec.shape[1:]:
        known = math.prod(filter(None, spec.shape))
        return [tuple(wanted or size // known for wanted in spec.shape)]
    last = ((1,) * len(spec.shape) + (stated or (size,)))[-len(spec.shape) :]
    orders = [last, (last[0], last[-1], *last[1:-1])] if len(last) > 2 else [last]
    fitting = (s for s in orders if all(b in (a, None) for a, b in zip(s, spec.shape, strict=True)))
    return list(dict.fromkeys(fitting))


def _read_feed(dump: Dump, sample: int, choice: tuple[tuple[InputSpec, Entry, Decoding], ...]) -> Tensors:
    feed = {}
    for spec, first, chosen in choice:
        entry = dump.entry(first.key, sample)
        ways = [pair for pair in _decode_input(entry, spec) if pair[0].order == chosen.order]
        if not ways:
            raise TracediffError(f"{entry.file.path} does not fit the input {spec}. Copy the dump again.")
        decoding, values = ways[0]
        feed[spec.name] = decoding.dequantize(values).astype(spec.dtype)
    return feed


def _fit_frames(dump: Dump, reference: SampledReference) -> Dump:
    """Make one sample of each frame, where a toolchain writes whole batches, or more frames than it was fed."""
    if dump.kind in _WRITES_IDLE_ENGINES and reference.has_values:
        return _drop_idle_engines(dump, len(reference.trace.samples))
    if dump.kind in _WRITES_BATCHES and (count := _count_frames(dump, reference)) > 1:
        samples = {
            f"{label}#{index}": {key: _take_frame(entry, index, count) for key, entry in entries.items()}
            for label, entries in dump.samples.items()
            for index in range(count)
        }
        return replace(dump, samples=samples)
    return dump


def _drop_idle_engines(dump: Dump, given: int) -> Dump:
    """Keep each run's first engines, which got its frames. The others' files hold whatever was in their memory."""
    runs = defaultdict(list)
    for label in dump.samples:
        runs[label.rpartition("/")[0]].append(label)
    fed, rest = divmod(given, len(runs))
    kept = [label for engines in runs.values() for label in engines[:fed]]
    if rest or not len(kept) == given < len(dump.samples):
        return dump
    warn(
        "idle-engines",
        f"{name_folder(dump.folder.path)} has files for each of the DPU's engines, but was compared on "
        f"{pluralize(given, 'sample')}. The later engines were taken to be idle, and these were read: "
        f"{first_few(kept, 3)}.",
    )
    return replace(dump, samples={label: dump.samples[label] for label in kept})


def _count_frames(dump: Dump, reference: SampledReference) -> int:
    """Find the batch size at which most files have the size of a tensor, and all that have its name do."""
    entries = [entry for entry in dump.entries.values() if not entry.refusal]
    held = {entry: arrays[0].size for entry in entries if (arrays := entry.file.read(entry.dtypes[:1]))}
    named = {entry: set(map(reference.size, reference.names.meant_by(entry))) for entry in held}
    sizes = set(map(reference.size, reference.shapes))

    def count_fitting(frames: int) -> int:
        fits = {entry: size // frames in (named[entry] or sizes) for entry, size in held.items()}
        is_credible = 2 * sum(fits.values()) > len(fits) and all(fits[e] for e in held if named[e])
        return sum(fits.values()) if frames == 1 or is_credible else 0

    common = math.gcd(*held.values())
    return max((n for n in range(1, common + 1) if common % n == 0), key=count_fitting, default=1)


def _take_frame(entry: Entry, index: int, count: int) -> Entry:
    shape = entry.shape
    if shape and shape[0] % count == 0:
        shape = (shape[0] // count, *shape[1:])
    codes = replace(entry.codes, frame=(index, count)) if entry.codes else None
    return replace(entry, file=replace(entry.file, frame=(index, count)), codes=codes, shape=shape)


def _warn_of_unread_tensors(dump: Dump, names: NameIndex, paired: Container[str]) -> None:
    """Name the files that were not read, although they are named after a tensor that the dump lacks."""
    if dump.kind != "generic":  # a vendor's folder has side files of its own
        return
    read = {entry.file.path.stem for entry in dump.entries.values()} | dump.incomplete.keys()
    unread = []
    for path in dump.folder.files:
        if path.stem in read or looks_numeric(path):  # the reader has named those
            continue
        parts = path.relative_to(dump.folder.root).with_suffix("").parts
        spellings = [path.name, *("/".join(parts[n:]) for n in range(len(parts)))]
        if any(tensor not in paired for tensor in names.look_up(spellings)):
            unread.append(path)
    warn_of_unread(dump.folder, unread)


def match_by_name(dump: Dump, reference: SampledReference, decoder: Decoder) -> Clues:
    clues, entries = Clues(), dump.entries.values()
    numbered = {e for e in entries if e.name.isdecimal() and not e.tensor and reference.names.meant_by(e)}
    belied = sum(_is_belied(entry, reference, decoder) for entry in numbered)
    # A converter's own numbers collide with an exporter's.
    distrusted = numbered if belied > thresholds.BELIED_NAMES * len(numbered) else set()
    for entry in entries:
        _check_shape(entry, decoder)
        if entry.refusal:
            clues.refused[entry] = entry.refusal
        elif entry in distrusted:
            clues.free[entry] = set()
        elif meant := reference.names.meant_by(entry):
            _check_map(entry, reference, decoder)
            _assign(clues, entry, meant, reference, decoder)
        elif entry.name.isdecimal() or not (is_parameter(entry.name) or reference.constants.meant_by(entry)):
            clues.free[entry] = set(reference.names.look_up(entry.guesses))
    for tensor, named in clues.named.items():
        named.sort(key=lambda entry: (entry.tensor is None, -entry.stage, entry.name != tensor))
    return clues


def _is_belied(entry: Entry, reference: SampledReference, decoder: Decoder) -> bool:
    """Whether the entry has another size than the tensor that it names, or clearly another tensor's values."""
    tensor = next(iter(reference.names.meant_by(entry)))
    if not decoder.has_size(entry, tensor):
        return True
    scores = {
        name: decoder.score(entry, name, reference.sampled.get(name))
        for name in [tensor, *decoder.list_alike(entry)]
    }
    return max(scores.values()) >= max(thresholds.GOOD_PAIR_DB, scores[tensor] + thresholds.CLEAR_DB)


def _assign(
    clues: Clues, entry: Entry, meant: dict[str, int], reference: SampledReference, decoder: Decoder
) -> None:
    """Give the entry to one of the tensors that its name means, or refuse it."""
    pairings = {name: p for name in meant if (p := decoder.choose(entry, name, reference.sampled.get(name)))}
    if not pairings:
        tensor = min(meant, key=meant.__getitem__)
        clues.refuse_size(entry, decoder.arrays(entry), tensor, reference.shapes[tensor])
        return
    scores = {name: pairing.agreement_db(reference.sampled.get(name)) for name, pairing in pairings.items()}
    # Of names that collide, the values choose; failing that, the closest spelling.
    close = [name for name in scores if scores[name] > max(scores.values()) - thresholds.BETTER_PAIR_DB]
    best = [name for name in close if meant[name] == min(meant[other] for other in close)]
    if len(best) > 1:
        clues.refused[entry] = f"its name fits {first_few(best)} alike; choose with --map"
        return
    clues.named.setdefault(best[0], []).append(entry)
    clues.confirmation_db += decoder.learn(pairings[best[0]], reference.sampled.get(best[0]))


def _check_shape(entry: Entry, decoder: Decoder) -> None:
    if entry.refusal or not (entry.shape and "shape" in entry.mapped):
        return
    if all(array.size != math.prod(entry.shape) for array in decoder.arrays(entry)):
        mismatch = entry.describe_mismatch(decoder.arrays(entry), "the map's shape", entry.shape)
        raise TracediffError(f"Cannot read {entry.file.path} ({mismatch}). Correct the row's shape or dtype.")


def _check_map(entry: Entry, reference: SampledReference, decoder: Decoder) -> None:
    if entry.tensor is None:
        return
    row = f"The map gives {entry.file.path.name} as {entry.tensor!r}"
    if entry.tensor not in reference.shapes:
        nearest = first_few(get_close_matches(entry.tensor, reference.shapes, 3) or reference.shapes)
        raise TracediffError(f"{row}, which the reference does not have. The nearest names are {nearest}.")
    if decoder.list_pairings(entry, entry.tensor):
        return
    problem = f"layout {entry.layout} has other axes"
    if not decoder.has_size(entry, entry.tensor):
        problem = entry.describe_mismatch(decoder.arrays(entry), entry.tensor, reference.shapes[entry.tensor])
    raise TracediffError(f"{row}, which does not fit ({problem}). Correct the row's tensor, dtype or layout.")
