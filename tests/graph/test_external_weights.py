import numpy as np
import onnx
import pytest
from support import CLASSIFIER, feeds, plain_outputs, warning_codes, write_model

import tracediff
from tracediff import TracediffError

FAULTY = "/block3/depthwise/act/Clip_output_0"


def in_subfolder(source, folder):
    (folder / "weights").mkdir(parents=True)
    path = folder / "model.onnx"
    onnx.save(onnx.load(source), path, save_as_external_data=True, location="weights/all", size_threshold=0)
    return path


def in_hub_cache(source, folder):
    """As Hugging Face keeps it: a snapshot of symlinks to blobs with other names."""
    for part in ("blobs", "snapshot"):
        (folder / part).mkdir(parents=True)
    path = folder / "snapshot/model.onnx"
    onnx.save(onnx.load(source), path, save_as_external_data=True, location="model.data", size_threshold=256)
    for number, file in enumerate(list(path.parent.iterdir())):
        file.rename(folder / f"blobs/{number}")
        file.symlink_to(f"../blobs/{number}")
    return path


@pytest.mark.parametrize("store", [in_subfolder, in_hub_cache])
def test_external_weights_give_the_results_of_embedded_ones(cli, tmp_path, store):
    samples, originals = feeds(CLASSIFIER, 1), [CLASSIFIER / "float.onnx", CLASSIFIER / "int8_broken.onnx"]
    models = [store(source, tmp_path / source.stem) for source in originals]
    for source, model in zip(originals, models, strict=True):
        (expected,) = plain_outputs(source, samples)
        trace = tracediff.dump(model, samples, tmp_path / "t", force=True)
        np.testing.assert_allclose(trace.read("logits").ravel(), expected, atol=1e-4)
        for target in (model.with_name("exposed.onnx"), tmp_path / "elsewhere/exposed.onnx"):
            assert cli("expose", model, "-o", target).status == 0
            np.testing.assert_allclose(plain_outputs(target, samples)[0], expected, atol=1e-4)
    external, embedded = (tracediff.compare(*pair, samples) for pair in (models, originals))
    assert external.layers.tensor[0] == FAULTY
    assert external.layers.to_csv(float_format="%.2f") == embedded.layers.to_csv(float_format="%.2f")


def test_exposing_beside_the_model_shares_its_weights(cli, tmp_path):
    model = in_subfolder(CLASSIFIER / "float.onnx", tmp_path)
    assert cli("expose", model, "-o", tmp_path / "exposed.onnx").err == ""
    assert sorted(path.name for path in tmp_path.iterdir()) == ["exposed.onnx", "model.onnx", "weights"]
    assert (tmp_path / "exposed.onnx").stat().st_size < (tmp_path / "weights/all").stat().st_size / 4


@pytest.mark.parametrize("name", ["float.onnx", "int8.onnx"])
@pytest.mark.parametrize(("size", "message"), [(None, "which is missing"), (1000, "truncated")])
def test_missing_or_truncated_weights_are_named(tmp_path, name, size, message):
    model, weights = in_subfolder(CLASSIFIER / name, tmp_path), tmp_path / "weights/all"
    weights.write_bytes(weights.read_bytes()[:size]) if size else weights.unlink()
    with pytest.raises(TracediffError, match=f"weights/all.*{message}"):
        tracediff.dump(model, feeds(CLASSIFIER, 1), tmp_path / "t")


def test_weights_outside_the_models_folder_are_refused(tmp_path):
    model = in_subfolder(CLASSIFIER / "float.onnx", tmp_path)
    proto = onnx.load(model, load_external_data=False)
    proto.graph.initializer[0].external_data[0].value = "../weights/all"
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/model.onnx").write_bytes(proto.SerializeToString())
    with pytest.raises(TracediffError, match="outside its folder"):
        tracediff.dump(tmp_path / "inner/model.onnx", feeds(CLASSIFIER, 1), tmp_path / "t")


def test_a_trace_is_not_replayed_on_weights_that_changed_since(tmp_path):
    graph = "g (float[1,4] x) => (float[1,4] y) { y = MatMul(x, w) }"
    plain = write_model(tmp_path / "plain.onnx", graph, w=np.eye(4, dtype="f"))
    model = in_subfolder(plain, tmp_path)
    trace = tracediff.dump(model, {"x": np.ones((1, 4), "f")}, tmp_path / "t")
    assert "model-changed" not in warning_codes(tracediff.compare(trace, plain))
    np.ones(16, "f").tofile(tmp_path / "weights/all")
    for given in (None, model):
        assert "model-changed" in warning_codes(tracediff.compare(trace, plain, model=given))
