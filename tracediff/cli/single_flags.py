"""The flags that several commands share one by one. Those that come in groups are in flags.py."""

from pathlib import Path
from typing import Annotated

from typer import Option

Include = Annotated[list[str] | None, Option(metavar="GLOB", help="Only these tensors. Repeats.")]
Exclude = Annotated[list[str] | None, Option(metavar="GLOB", help="Not these tensors. Repeats.")]
JudgeFlag = Annotated[
    list[str] | None,
    Option(
        metavar="GLOB[=KIND]",
        help="The outputs that count: classes, mask, detections, heatmap, landmarks, embedding, sound, values or "
        "state. Repeats.",
    ),
]
StateFlag = Annotated[
    list[str] | None,
    Option(
        metavar="OUT=IN",
        help="The output that feeds an input at the next step, or none. Repeats.",
        rich_help_panel="Inputs",
    ),
]
GenerateFlag = Annotated[
    int | None,
    Option(
        metavar="N",
        min=1,
        help="Judge N tokens of greedy decoding after each prompt.",
        rich_help_panel="Inputs",
    ),
]
TargetFlag = Annotated[
    str,
    Option(
        metavar="cpu|npu",
        help="npu: exact integer arithmetic, and only integer remedies.",
        rich_help_panel="Running a model",
    ),
]
EncodingsFlag = Annotated[
    Path | None,
    Option(
        metavar="FILE",
        help="AIMET's encodings, the QDQ model that a dump was made from, or none. Default: the file beside the model.",
    ),
]
