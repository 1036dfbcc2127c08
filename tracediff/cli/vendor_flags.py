"""The flags that say how a vendor's dump is read."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

if TYPE_CHECKING:
    from tracediff.dumps.entries import DumpOptions

_dump = functools.partial(Option, rich_help_panel="Vendor dumps", show_default=False)


@dataclass(frozen=True)
class VendorFlags:
    source_kind: Annotated[
        str | None,
        _dump(metavar="NAME", help="The reader to use, such as tidl or generic. Default: by content."),
    ] = None
    layer_info: Annotated[
        list[Path] | None, _dump(metavar="PATH", help="TIDL's layer_info.txt, or a folder above it. Repeats.")
    ] = None
    map: Annotated[
        Path | None, _dump(metavar="FILE.csv", help="Each file's tensor, dtype, shape, layout and scale.")
    ] = None
    write_map: Annotated[
        Path | None, _dump(metavar="FILE.csv", help="Write the best guess of that map, to correct.")
    ] = None

    def sources(self) -> list[Path | None]:
        return [self.map, *(self.layer_info or ())]

    def options(self) -> "DumpOptions":
        from tracediff.dumps.entries import DumpOptions

        kind = self.source_kind and self.source_kind.lower()
        return DumpOptions(kind, tuple(self.layer_info or ()), self.map, self.write_map)
