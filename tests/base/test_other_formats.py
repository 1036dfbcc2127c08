"""A model in a format that tracediff does not read is named by every command, with a way forward."""

import pickle
import re
import shutil
import zipfile
from pathlib import Path

import pytest
from support import CLASSIFIER

import tracediff
from tracediff.base.wrong_files import FORMATS

FLOAT = CLASSIFIER / "float.onnx"
COMMANDS = [
    "compare FILE m.onnx --random 1",
    "compare m.onnx FILE --random 1",
    "compare m.onnx m.onnx --model FILE --random 1",
    "dump FILE -o t --random 1",
    "dump FILE -o t --random 1 --runtime openvino",
    "inspect FILE --random 1",
    "expose FILE -o out.onnx",
    "check FILE",
    "fix FILE m.onnx -o out.onnx --random 1",
    "show FILE",
]


@pytest.fixture(autouse=True)
def in_a_folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(FLOAT, "m.onnx")


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def save_checkpoint(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("best/data.pkl", pickle.dumps(Trap()))


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_names_a_checkpoint_and_never_loads_it(cli, command):
    if "openvino" in command:
        pytest.importorskip("openvino")
    save_checkpoint("best.pt")
    result = cli(*command.replace("FILE", "best.pt").split())
    assert result.status == 2
    assert re.search(r"best.pt is a PyTorch file.*torch\.onnx\.export", result.prose)
    assert not Path("unpickled").exists()


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.PTH", b"", "PyTorch.*export"),
        ("a.safetensors", b'\x08\x01\0\0\0\0\0\0{"w', "safetensors.*export"),
        ("a.rknn", b"", "RKNN.*accuracy_analysis"),
        ("a.engine", b"", "TensorRT.*polygraphy run"),
        ("a.dlc", b"PK\x03\x04", "Qualcomm.*--debug"),
        ("a.xmodel", b"\x0a", "Xilinx.*XLNX_ENABLE_DUMP"),
        ("a.nef", b"", "Kneron.*mode=3"),
        ("a.hef", b"", "Hailo.*npy"),
        ("a.mlmodel", b"\x08\x04\x12\x00", "Core ML.*coremltools"),
        ("saved_model.pb", b"\x08\x01\x12\x00", "TensorFlow.*tf2onnx"),
        ("a.h5", b"", "Keras.*tf2onnx"),
        ("a.mnn", b" \0\0\0", "MNN.*CallBack"),
        ("a.ncnn.bin", b"\0\0\0\0", "ncnn.*blobs"),
        ("renamed.onnx", b"GGUF\x03", "GGUF.*ONNX"),
        ("renamed.bin", b"RKNN\x06\0\0\0", "RKNN"),
        ("renamed", b"7767517\r\n3 3", "ncnn"),
    ],
)
def test_a_format_is_known_by_its_name_or_its_first_bytes(name, content, words):
    Path(name).write_bytes(content)
    for attempt in (
        lambda: tracediff.compare(FLOAT, name, CLASSIFIER / "images", preprocessing="imagenet"),
        lambda: tracediff.open_trace(name),
    ):
        with pytest.raises(tracediff.TracediffError, match=f"{name} is .*{words}"):
            attempt()


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (["net.mlpackage/Data/weights/weight.bin"], "Core ML"),
        (["net/saved_model.pb", "net/variables/variables.index"], "TensorFlow"),
        (["net/config.json", "net/model.safetensors"], "safetensors"),
        (["net/config.json", "net/pytorch_model.bin"], "PyTorch"),
        (["net/a.param", "net/a.bin"], "ncnn"),
        (["net/conv1.pt", "net/conv2.pt"], "np.save"),
    ],
)
def test_a_folder_that_holds_a_model_is_not_taken_for_a_dump(cli, files, words):
    for file in map(Path, files):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(bytes(48))
    result = cli("compare", FLOAT, Path(files[0]).parts[0], "--random", 1)
    assert (result.status, words in result.prose) == (2, True), result.prose


def test_a_saved_tensor_is_no_input(cli):
    save_checkpoint("x.pt")
    assert ".npy or .npz" in cli("dump", FLOAT, "-o", "t", "-i", "x.pt").prose


@pytest.mark.parametrize("name", ["model.pb", "model.pt"])
def test_an_onnx_model_is_read_whatever_its_name(cli, name):
    assert cli("compare", shutil.copy(FLOAT, name), name, "--random", 1, "--fast").status == 0


def test_the_advice_names_no_page_since_a_wheel_has_none():
    assert [known.what for known in FORMATS if ".md" in known.advice] == []
