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
from tracediff.report.html import to_html
from tracediff.report.pictures import output_pictures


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
