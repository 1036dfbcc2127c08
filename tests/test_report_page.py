import base64
import io
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from report_support import AWKWARD_NAMES, compared, faulty_chain, made_report
from support import SEGMENTER, feeds

import tracediff
from tracediff.render.html import to_html
from tracediff.render.plots import output_pictures

CULPRIT = "/stage1/Add_1_output_0"


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("there is no chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def opened(browser, tmp_path):
    """Opens a report's page. Any error, dialog or request fails the test."""
    page, path, surprises = browser.new_page(), tmp_path / "report.html", []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, surprises.append)
    page.on("request", lambda request: request.url == path.as_uri() or surprises.append(request.url))

    def open_report(report):
        path.write_text(to_html(report), encoding="utf-8")
        page.goto(path.as_uri())
        return page

    yield open_report
    page.close()
    assert surprises == []


@pytest.fixture(scope="module")
def segmenter():
    return tracediff.compare(SEGMENTER / "float.onnx", SEGMENTER / "int8_broken.onnx", feeds(SEGMENTER, 1))


def names(page):
    return page.locator("#layers tbody tr:not([hidden]) td.tensor").all_text_contents()


def plotted(page, chart):
    read = (
        "id => Object.fromEntries(Chart.getChart(id).data.datasets.map(d => [d.label, d.data.map(p => p.y)]))"
    )
    return page.evaluate(read, chart)


def pixels(picture):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(picture.source.split(",")[1]))))


def test_the_page_sorts_filters_and_opens_a_layer(opened, segmenter):
    page, layers = opened(segmenter), segmenter.layers.set_index("tensor")
    assert names(page) == list(layers.index)
    for is_ascending in (True, False):
        page.get_by_role("button", name="SNR").click()
        assert list(layers.snr_db[names(page)]) == pytest.approx(
            sorted(layers.snr_db, reverse=not is_ascending)
        )
    page.get_by_role("button", name="impact").click()
    assert names(page)[0] == CULPRIT
    page.fill("#filter", "stage2 SOFTMAX")
    assert names(page) == ["/stage2/attention/Softmax_output_0"]
    page.locator("#layers tbody tr:not([hidden])").click()
    assert page.inner_text("#layer-name") == "/stage2/attention/Softmax_output_0"
    page.locator("#reads button").click()
    assert "/stage2/attention/Softmax_output_0" in page.inner_text("#feeds")


def test_the_plots_show_the_reports_figures_in_light_and_dark(opened, segmenter):
    page, layers = opened(segmenter), segmenter.layers.set_index("tensor")
    depth = plotted(page, "depth")
    assert depth["accumulated"] == pytest.approx(list(layers.snr_db[segmenter.run["graph_order"]]))
    assert depth["culprit"] == pytest.approx([layers.own_snr_db[CULPRIT]])
    assert plotted(page, "histograms").keys() == {"reference", "candidate", "quantized range"}
    assert len(set(plotted(page, "scatter")["elements"])) <= 4  # the planted step is that coarse
    assert page.locator("#maps img").count() == 2
    assert page.locator(".output-pictures img").count() == 4
    light = page.evaluate("Chart.defaults.color")
    page.emulate_media(color_scheme="dark")
    page.locator("#suspects button").last.click()
    assert page.evaluate("Chart.defaults.color") != light


def test_names_stay_text_on_the_page(opened, tmp_path):
    awkward = [*AWKWARD_NAMES, "<!--<script>", "<img src=x onerror=alert(1)>", "{{ 7 * 7 }}"]
    page = opened(compared(faulty_chain(tmp_path, awkward)))
    assert set(names(page)) == {"x", *awkward}
    assert page.inner_text("#layer-name") == awkward[1]
    assert awkward[1] in page.inner_text("#verdict")


def test_the_page_works_without_a_replay(opened, tmp_path):
    page = opened(compared(faulty_chain(tmp_path, ["a", "b", "c"]), fast=True))
    assert plotted(page, "depth").keys() == {"accumulated"}
    assert "--layer" in page.inner_text("#note")


def test_the_page_works_with_nan(opened, tmp_path):
    page = opened(compared(faulty_chain(tmp_path, ["a", "b", "c"], fault=np.nan)))
    assert "0 in the reference and 256 in the candidate" in page.inner_text("#note")


def test_the_page_forbids_the_network_and_stays_under_5_mb_at_2000_layers(segmenter):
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


def test_one_bad_pixel_of_a_large_depth_map_stays_visible():
    ours = np.ones((1, 700, 900), np.float32)
    theirs = ours.copy()
    theirs[0, 333, 777] = np.nan
    assert (pixels(output_pictures(ours, theirs, -1, False)[-1]) == 255).sum() == 1


@pytest.mark.parametrize("shape", [(1, 1000), (1, 1000, 1, 1), (1, 84, 8400), (7,)])
def test_scores_and_boxes_are_not_pictured(shape):
    assert output_pictures(np.ones(shape), np.zeros(shape), 1, False) == []


@pytest.mark.parametrize(("column", "clicks"), [("cosine", 1), ("MAE", 2)])
def test_a_layer_with_no_finite_value_sorts_as_the_worst_and_opens(opened, column, clicks):
    report = made_report(["first", "void", "last"])
    report.rows[1] = replace(report.rows[1], cosine=None, mae=None, max_abs_error=None)
    page = opened(report)
    page.get_by_role("button", name=column).click(click_count=clicks)
    assert names(page) == ["void", "last", "first"]
    page.locator("#layers tbody tr").first.click()
    assert "cosine" not in page.inner_text("#facts")
