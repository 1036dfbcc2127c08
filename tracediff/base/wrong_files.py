"""Name the files that users give in place of the one they meant: Git LFS pointers, archives and other formats."""

import re
from dataclasses import dataclass
from pathlib import Path

from tracediff.base.errors import TracediffError

_LFS_POINTER = b"version https://git-lfs."
_ARCHIVES = {b"PK\x03\x04": "zip", b"\x1f\x8b\x08": "gzip", b"\xfd7zXZ": "xz", b"7z\xbc\xaf": "7z"}
_ONNX_START = b"\x08"  # the tag of ir_version, with which other protobufs start too
_TAR_MARK = slice(257, 262)


@dataclass(frozen=True)
class Format:
    what: str
    names: str  # a pattern for the end of the file's name
    advice: str
    start: bytes | None = None  # a pattern for its first bytes


def _dump(how: str) -> str:
    return f"{how}, and compare the float ONNX model with that dump"


_FROM_TORCH = (
    "Build the module in Python and export it with torch.onnx.export. To check that export, give the module itself "
    "to tracediff.compare"
)
_FROM_TENSORFLOW = "Convert it with `python -m tf2onnx.convert`, and give the ONNX file"
_BY_OUTPUTS = (
    "Convert the copy that `tracediff expose` makes of its ONNX model, save each output as a .npy file"
)

FORMATS = (
    Format(
        "a PyTorch file, which is never loaded because that can run code",
        r"\.(pt|pth|pt2|ptl|ckpt|torchscript|pth\.tar)|pytorch_model.*\.bin",
        _FROM_TORCH,
        rb"PK\x03\x04.*/data\.pkl|\x80\x02\x8a\x0a\x6c\xfc",
    ),
    Format(
        "a file of safetensors, which holds weights but no graph",
        r"\.safetensors",
        _FROM_TORCH,
        rb'.{4}\0{4}\{"',
    ),
    Format(
        "a Python pickle, which is never loaded because that can run code",
        r"\.(pkl|pickle|joblib)",
        "Load it yourself, and export the model to ONNX",
    ),
    Format(
        "a GGUF model",
        r"\.gguf",
        "Export the original model to ONNX, as with `optimum-cli export onnx`; llama.cpp's kernels cannot be traced",
        b"GGUF",
    ),
    Format(
        "an ExecuTorch program",
        r"\.pte",
        _dump("Export the module with torch.onnx.export, save the tensors of its ETDump as .npy files"),
        b"....ET12",
    ),
    Format("a Keras model", r"\.(h5|hdf5|keras)", _FROM_TENSORFLOW, b"\x89HDF\r\n"),
    Format("a TensorFlow graph or SavedModel", r"\.(pb|pbtxt)", _FROM_TENSORFLOW),
    Format(
        "a TFLite model, which only `dump`, `compare` and `inspect` run",
        r"\.tflite",
        "Here, give the ONNX model that it was made from",
        b"....TFL3",
    ),
    Format(
        "an OpenVINO model, which only `dump`, `compare` and `inspect` run",
        r"\.xml",
        "Here, give the ONNX model that it was made from",
    ),
    Format(
        "a model in onnxruntime's own format",
        r"\.ort",
        "Give the ONNX file that it was made from",
        b"....ORTM",
    ),
    Format(
        "a Core ML model",
        r"\.(mlmodel|mlpackage|mlmodelc)",
        _dump("Make the tensors of interest its outputs with coremltools, save each as a .npy file"),
    ),
    Format(
        "a PaddlePaddle model",
        r"\.(pdmodel|pdiparams|pdparams)",
        "Convert it with paddle2onnx, and give the ONNX file",
    ),
    Format(
        "a Caffe model",
        r"\.(caffemodel|prototxt)",
        "`tracediff check --for dpu` reads one that DECENT quantized. To compare, convert the float model to ONNX, and "
        "give the quantizer's dump as the candidate",
    ),
    Format("a Darknet model", r"\.weights", "Convert it to ONNX, and give that file"),
    Format(
        "a compiled Rockchip RKNN model",
        r"\.rknn",
        _dump("Write a snapshot with rknn.accuracy_analysis"),
        b"RKNN",
    ),
    Format(
        "a TensorRT engine",
        r"\.(engine|plan|trt)",
        _dump("Run `polygraphy run model.onnx --trt --trt-outputs mark all --save-outputs out.json`"),
        b"[fp]trt",
    ),
    Format(
        "a Qualcomm DLC model",
        r"\.dlc",
        _dump("Run it with `snpe-net-run --debug` or `qnn-net-run --debug`"),
    ),
    Format("a compiled Xilinx model", r"\.xmodel", _dump("Run it in VART with XLNX_ENABLE_DUMP=1")),
    Format("a Kneron model", r"\.(nef|bie)", _dump("Quantize with `analysis(..., mode=3)`")),
    Format(
        "a Hailo model",
        r"\.(hef|har)",
        _dump("Save each layer's result in Hailo's emulator as a .npy file"),
        b"\x01HEF",
    ),
    Format("a Sophgo model", r"\.(bmodel|cvimodel)", _dump("Run `model_deploy --compare_all --debug`")),
    Format(
        "an ncnn model",
        r"\.(param|ncnn\.bin)",
        _dump("Extract all its blobs in Python with light mode off, save them by name with np.savez"),
        rb"7767517\s",
    ),
    Format(
        "an MNN model",
        r"\.mnn",
        _dump("Copy each operator's result in runSessionWithCallBackInfo, save them by name with np.savez"),
    ),
    Format("a compiled model for an NPU", r"\.(om|kmodel|axmodel|hbm|nb|dla)", _dump(_BY_OUTPUTS)),
)


def refuse_lfs_pointer(path: Path) -> None:
    if read_start(path).startswith(_LFS_POINTER):
        raise TracediffError(
            f"{path} is only a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository."
        )


def refuse_archive(path: Path) -> None:
    start = read_start(path)
    kinds = [kind for magic, kind in _ARCHIVES.items() if start.startswith(magic)]
    if kinds or start[_TAR_MARK] == b"ustar":
        raise TracediffError(
            f"{path} is a {kinds[0] if kinds else 'tar'} archive. Unpack it, and give what it holds."
        )


def refuse_other_format(path: Path, advice: str | None = None) -> None:
    """Refuse a file or folder in a known format, with `advice` in place of that for a model.

    Its first bytes count before its name, since users rename files.
    """
    start = read_start(path)
    by_content = (f for f in FORMATS if f.start and re.match(f.start, start, re.DOTALL))
    by_name = (f for f in FORMATS if re.search(f"({f.names})$", path.name.lower()))
    if path.exists() and (known := next(by_content, None) or next(by_name, None)):
        raise TracediffError(f"{path} is {known.what}. {advice or known.advice}.")


def refuse_unless_onnx_like(path: Path) -> None:
    """Name a wrong file by its first bytes, since it may be too large to parse."""
    if not read_start(path).startswith(_ONNX_START):
        refuse_lfs_pointer(path)
        refuse_other_format(path)
        refuse_archive(path)


def read_start(path: Path) -> bytes:
    """Read enough of a file to know its format; nothing if it is no regular file."""
    if not path.is_file():  # a pipe can be read only once
        return b""
    with path.open("rb") as file:
        return file.read(_TAR_MARK.stop)
