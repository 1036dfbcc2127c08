"""Name the files that users give in place of the one they meant: Git LFS pointers and archives."""

from pathlib import Path

from tracediff.errors import TracediffError

_LFS_POINTER = b"version https://git-lfs."
_ARCHIVES = {b"PK\x03\x04": "zip", b"\x1f\x8b\x08": "gzip", b"\xfd7zXZ": "xz", b"7z\xbc\xaf": "7z"}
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
        is_checkpoint = path.suffix.lower() in (".pt", ".pth", ".ckpt", ".keras")
        advice = "Export the model to ONNX" if is_checkpoint else "Unpack it, and give what it holds"
        raise TracediffError(f"{path} is a {kinds[0] if kinds else 'tar'} archive. {advice}.")


def _read_start(path: Path) -> bytes:
    if not path.is_file():  # a pipe can be read only once
        return b""
    with path.open("rb") as file:
        return file.read(_TAR_MARK.stop)
