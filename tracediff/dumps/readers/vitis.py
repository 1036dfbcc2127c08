"""The Vitis AI quantizers for TensorFlow and ONNX, and AMD Quark: `<name>.bin` codes and `<name>_float.bin`."""

from dataclasses import replace

from tracediff.dumps.entries import DumpFolder, Entry
from tracediff.dumps.files import ANY_TYPE, CODES
from tracediff.dumps.names import add_usual_hints, is_parameter, strip_suffixes
from tracediff.dumps.readers.generic import entries_of, tensor_files

_REAL = "_float"
_FIX_NEURON = r"_int8|_aquant"
_CODES, _DEQUANTIZED = "_QuantizeLinear_Output", "_DequantizeLinear_Output"


def recognises(folder: DumpFolder) -> bool:
    return any(
        path.stem.endswith((_REAL, "_aquant", "_aquant_int8"))
        or any(name.startswith("dump_results") for name in folder.names_above(path))
        for path in folder.files
        if path.suffix in (".bin", ".txt")
    )


def read(folder: DumpFolder) -> list[Entry]:
    paths = [path for path in tensor_files(folder) if "dump_results_weights" not in folder.names_above(path)]
    files: dict[tuple[str, str], Entry] = {}
    for entry in entries_of(folder, paths):
        files.setdefault((entry.sample, entry.name), entry)
    entries = []
    for (sample, stem), entry in files.items():
        name = stem.removesuffix(_REAL)
        if is_parameter(name) or (sample, stem + _REAL) in files:
            continue
        stems = strip_suffixes(name, _FIX_NEURON)
        # Keras layers get a prefix, and only TensorFlow's graphs are channels-last.
        guesses = (name.removeprefix("quant_"),)
        entry = replace(entry, name=name, stems=stems, guesses=guesses, layout="NHWC" if stems else None)
        if name == stem or name.endswith(_CODES):  # a "_float" file has its tensor's own type
            entry = replace(entry, dtypes=CODES, stage=len(stems))
        else:
            quantized = name.removesuffix(_DEQUANTIZED) + _CODES + _REAL
            codes = files.get((sample, name)) or files.get((sample, quantized))
            entry = replace(entry, dtypes=ANY_TYPE, codes=codes.file if codes else None, stage=len(stems))
        entries.append(add_usual_hints(entry))
    return entries
