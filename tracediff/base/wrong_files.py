"""Name the files that users give in place of the one they meant: Git LFS pointers, archives and other formats."""

from pathlib import Path

from tracediff.base.errors import TracediffError
from tracediff.base.other_formats import find_format

_LFS_POINTER = b"version https://git-lfs."
_ARCHIVES = {b"PK\x03\x04": "zip", b"\x1f\x8b\x08": "gzip", b"\xfd7zXZ": "xz", b"7z\xbc\xaf": "7z"}
_ONNX_START = b"\x08"  # the tag of ir_version, with which other protobufs start too
_TAR_MARK = slice(257, 262)


def refuse_lfs_pointer(path: Path) -> None:
    if _read_start(path).startswith(_LFS_POINTER):
        raise TracediffError(
            f"{path} is only a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository."
        )


def refuse_archive(path: Path) -> None:
    start = _read_start(path)
    kinds = [kind for magic, kind in _ARCHIVES.items() if start.startswith(magic)]
    if kinds or start[_TAR_MARK] == b"ustar":
        raise TracediffError(
            f"{path} is a {kinds[0] if kinds else 'tar'} archive. Unpack it, and give what it holds."
        )


def refuse_other_format(path: Path, advice: str | None = None) -> None:
    """Refuse a file or folder in a known format, with `advice` in place of that for a model."""
    if path.exists() and (found := find_format(path, _read_start(path))):
        raise TracediffError(f"{path} is {found.what}. {advice or found.advice}.")


def refuse_unless_onnx_like(path: Path) -> None:
    """Name a wrong file by its first bytes, since it may be too large to parse."""
    if not _read_start(path).startswith(_ONNX_START):
        refuse_lfs_pointer(path)
        refuse_other_format(path)
        refuse_archive(path)


def _read_start(path: Path) -> bytes:
    if not path.is_file():  # a pipe can be read only once
        return b""
    with path.open("rb") as file:
        return file.read(_TAR_MARK.stop)
