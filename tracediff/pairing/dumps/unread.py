"""Name the files of a dump that were not read, although they are named after a tensor that it lacks."""

from collections.abc import Container

from tracediff.pairing.dumps.entries import Dump, Entry
from tracediff.pairing.dumps.files import TensorFile, looks_numeric
from tracediff.pairing.dumps.names import NameIndex
from tracediff.pairing.dumps.readers.generic import warn_of_unread


def warn_of_unread_tensors(dump: Dump, names: NameIndex, paired: Container[str]) -> None:
    if dump.kind != "generic":  # a vendor's folder has side files of its own
        return
    read = {entry.file.path.stem for entry in dump.entries.values()} | dump.incomplete.keys()
    unread = []
    for path in dump.folder.files:
        if path.stem in read or looks_numeric(path):  # the reader has named those
            continue
        parts = path.relative_to(dump.folder.root).with_suffix("").parts
        entry = Entry(
            path.name, TensorFile(path), stems=tuple("/".join(parts[n:]) for n in range(len(parts)))
        )
        if any(tensor not in paired for tensor in names.meant_by(entry)):
            unread.append(path)
    warn_of_unread(dump.folder, unread)
