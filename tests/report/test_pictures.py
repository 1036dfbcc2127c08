"""What of the page needs no browser."""

import base64
import io
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from report_support import made_report
from support import SEGMENTER, feeds

import tracediff
from tracediff.diagnosis.result import Boxes
from tracediff.judging.detections import decode, list_confident
from tracediff.report.html import to_html
from tracediff.report.pictures import box_pictures, output_pictures


def pixels(picture):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(picture.source.split(",")[1]))))


def test_the_page_forbids_the_network_and_stays_under_5_mb_at_2000_layers():
    segmenter = tracediff.compare(
        SEGMENTER / "float.onnx", SEGMENTER / "int8_broken.onnx", feeds(SEGMENTER, 1)
    )
    more = made_report(
        [f"/model/encoder/stages.3/layers.{n}/attention/self/value/MatMul_output_0" for n in range(2000)]
    )
    page = to_html(replace(segmenter, rows=segmenter.rows + more.rows))
    assert "Content-Security-Policy\" content=\"default-src 'none';" in page
    assert "sourceMappingURL" not in page
    assert len(page.encode()) < 5e6


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)], ids=["channels first", "channels last"])
def test_a_masks_difference_is_where_the_class_differs(order):
    ours, theirs = np.float32(np.random.default_rng(0).normal(size=(2, 1, 5, 16, 24)))
    difference = output_pictures(ours.transpose(order), theirs.transpose(order), -1, True)[2]
    np.testing.assert_array_equal(pixels(difference) > 0, (ours.argmax(1) != theirs.argmax(1))[0])


def test_a_mask_keeps_its_shape_and_each_class_has_its_own_colour():
    labels = np.broadcast_to(np.arange(512) // 27, (1, 256, 512))
    drawn = output_pictures(labels, labels, -1, True)[0]
    colours = {meaning: colour for colour, meaning in drawn.key}
    assert (pixels(drawn).shape, len(set(colours.values()))) == ((128, 256, 3), 19)
    assert colours["class 18"] == f"#{pixels(drawn)[0, -1].tobytes().hex()}"


@pytest.mark.parametrize("unit", [[1, 1, 1, 1], [200, 100, 200, 100]], ids=["from 0 to 1", "in pixels"])
def test_the_boxes_that_a_model_chose_are_drawn_whatever_their_number(unit):
    rows = np.array([[0.1, 0.2, 0.5, 0.6, 0.9, 3], [0.5, 0.5, 1, 1, 0.8, 1], [0, 0, 1, 1, 0.01, 1]]) * [
        *unit,
        1,
        1,
    ]
    sides = [list_confident(side, True) for side in decode({"y": (rows, rows[1:])}, True)]
    reference, candidate = box_pictures(Boxes("y", sides, {}), (100, 200))
    assert reference.boxes == ((10, 20, 40, 40, "3: 0.90", True), (50, 50, 50, 50, "1: 0.80", False))
    assert candidate.boxes == reference.boxes[1:]


def test_offsets_from_unknown_anchors_are_not_drawn_as_boxes(random):
    offsets, scores = random.normal(size=(1, 500, 4)), random.uniform(size=(1, 500, 2))
    both = decode({"boxes": (offsets, offsets), "scores": (scores, scores)}, False)
    assert box_pictures(Boxes("boxes", [list_confident(side, False) for side in both], {}), (300, 300)) == []


def test_a_small_error_is_drawn_dark():
    ours = np.random.default_rng(0).normal(size=(1, 32, 32))
    assert pixels(output_pictures(ours, 1.01 * ours, -1, False)[-1]).max() < 40


def test_one_bad_pixel_of_a_large_depth_map_stays_visible():
    ours = np.ones((1, 700, 900), np.float32)
    theirs = ours.copy()
    theirs[0, 333, 777] = np.nan
    assert (pixels(output_pictures(ours, theirs, -1, False)[-1]) == 255).sum() == 1


@pytest.mark.parametrize("shape", [(1, 1000), (1, 1000, 1, 1), (1, 84, 8400), (7,)])
def test_scores_and_boxes_are_not_pictured(shape):
    assert output_pictures(np.ones(shape), np.zeros(shape), 1, False) == []
