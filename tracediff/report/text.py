"""Users' names as safe text, numbers as they are shown everywhere, and tables that fit any terminal."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from rich.cells import cell_len, set_cell_size
from rich.console import Console, ConsoleOptions, Group, RenderableType
from rich.padding import Padding
from rich.text import Text

SORTS = ("blame", "snr", "cosine", "mae", "graph")
# The columns that hold words, and so are aligned left.
WORDS = (
    "output",
    "tensor",
    "module",
    "op",
    "cause",
    "shape",
    "kind",
    "agreement",
    "remedy",
    "figures",
    "setting",
)
Columns = dict[str, Sequence[str]]

_GAP = "  "
_CUT = "..."


def printable(text: str, kept: str = "") -> str:
    """Spell out control characters, which in a name could steer a terminal or break a row."""
    return "".join(c if c.isprintable() or c in kept else c.encode("unicode_escape").decode() for c in text)


def decibels(value: float | None) -> str:
    return "-" if value is None else f"{value:z.1f}"


def number(value: float | None, spec: str) -> str:
    return "-" if value is None else format(value, spec)


@dataclass(frozen=True)
class Table:
    """A table that, unlike rich's, lets a long name take a line of its own, so that it can be copied whole."""

    columns: Columns
    name_column: str
    width: int
    optional: Sequence[str] = ()

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        columns = {
            header: [_encodable(cell, options.encoding) for cell in (header, *cells)]
            for header, cells in self.columns.items()
        }
        widths = self._widths(columns)
        for place, cells in enumerate(zip(*(columns[header] for header in widths), strict=True)):
            for line in self._lines(dict(zip(widths, cells, strict=True)), widths):
                yield Text(line, "" if place else "bold")
            if not place:
                yield Text(("-" if options.ascii_only else "─") * min(self.width, _total(widths)), "dim")

    def _widths(self, columns: dict[str, list[str]]) -> dict[str, int]:
        """Choose the widths. Optional columns give way, first to last, to the longest name that can share a line."""
        widths = {header: max(map(cell_len, cells)) for header, cells in columns.items()}
        needed = {header: size for header, size in widths.items() if header not in self.optional}
        room = self.width - _total(needed | {self.name_column: 0})
        heading, *names = map(cell_len, columns[self.name_column])
        sharing = [size for size in names if size <= room]
        # Where most names take a line of their own anyway, dropping columns would gain little.
        widths[self.name_column] = max([heading, *sharing]) if 2 * len(sharing) >= len(names) else heading
        for header in self.optional:
            if _total(widths) > self.width:
                widths.pop(header, None)
        return widths

    def _lines(self, row: dict[str, str], widths: dict[str, int]) -> Iterator[str]:
        line = ""
        for header, cell in row.items():
            padding = " " * (widths[header] - cell_len(cell))
            if cell_len(cell) > widths[header]:
                yield line + _shortened(cell, self.width - cell_len(line))
                line = " " * (cell_len(line) + widths[header])
            else:
                line += cell + padding if header in (self.name_column, *WORDS) else padding + cell
            line += _GAP
        yield line.rstrip()


def indent(text: str) -> RenderableType:
    return Padding(Text(printable(text)), (0, 0, 0, 2), expand=False)


def _encodable(text: str, encoding: str) -> str:
    """Escape what the encoding lacks. The stream would do so too late for the text to be measured."""
    return printable(text).encode(encoding, "backslashreplace").decode(encoding)


def _total(widths: dict[str, int]) -> int:
    return sum(widths.values()) + len(_GAP) * (len(widths) - 1)


def _shortened(name: str, room: int) -> str:
    """Cut the middle out of a name, since both its ends tell layers apart."""
    if cell_len(name) <= room:
        return name
    half = max(1, (room - len(_CUT)) // 2)
    return set_cell_size(name, half).rstrip() + _CUT + set_cell_size(name[::-1], half).rstrip()[::-1]


def paragraphs(*sections: Iterable[RenderableType]) -> Group:
    """Join the sections that are not empty, with a blank line between them."""
    parts: list[RenderableType] = []
    for section in sections:
        if lines := list(section):
            parts += ["", *lines]
    return Group(*parts[1:])
