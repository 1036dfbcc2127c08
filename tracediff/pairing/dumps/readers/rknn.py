"""Rockchip RKNN: the snapshot that `accuracy_analysis` writes."""

from dataclasses import replace
from pathlib import Path

from tracediff.pairing.dumps.dump import DumpFolder
from tracediff.pairing.values.entries import Entry, TensorFile, read_text, strip_suffixes

_NAMES = "map_name_to_file.txt"
_RUNS = ("simulator", "golden", "runtime")
_CONVERTED = r"_+(int8|int16|float16)"
_ADDED = _CONVERTED + r"|[-_](rs|sw|mm|tp|pad)"


def recognises(folder: DumpFolder) -> bool:
    snapshots = (run.parent for run in _find_runs(folder))
    return any((snapshot / _NAMES).is_file() or (snapshot / "golden").is_dir() for snapshot in snapshots)


def read(folder: DumpFolder) -> list[Entry]:
    entries: list[Entry] = []
    root = folder.root.resolve()
    for run, paths in _find_runs(folder).items():
        sample = run.parent.relative_to(root).as_posix() if run.parent.is_relative_to(root) else "."
        names = _read_names(run.parent / _NAMES)
        # The text copies keep only six decimals, and no shape.
        files = {path.stem: path for suffix in (".txt", ".npy") for path in paths if path.suffix == suffix}
        for stem in [stem for stem in names | files if stem in files]:
            name = names.get(stem, stem)
            stems = strip_suffixes(name, _CONVERTED)
            follows_plain = stems and any((e.name, e.sample) == (stems[0], sample) for e in entries)
            stage = 1 if follows_plain and name.endswith(("_int8", "_int16")) else -len(stems)
            entry = Entry(name, TensorFile(files[stem]), sample, stems=stems, stage=stage)
            entries.append(replace(entry, guesses=strip_suffixes(name, _ADDED)))
    return entries


def _find_runs(folder: DumpFolder) -> dict[Path, list[Path]]:
    """Group the files by run: the simulator's in each snapshot, or the run that the user named."""
    runs: dict[Path, list[Path]] = {}
    root = folder.root.resolve()
    for path in folder.files:
        parent = root / folder.relative(path.parent)
        run = parent.parent if parent.name == "npy" else parent
        if run.name == _RUNS[0] or (run.name in _RUNS and root.is_relative_to(run)):
            runs.setdefault(run, []).append(path)
    return runs


def _read_names(path: Path) -> dict[str, str]:
    lines = read_text(path).splitlines() if path.is_file() else []
    rows = [line.strip().rsplit(maxsplit=1) for line in lines]
    return {Path(row[1]).stem: row[0] for row in rows if len(row) == 2}
