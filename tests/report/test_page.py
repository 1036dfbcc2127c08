import base64
import io
import shutil
from dataclasses import replace
from urllib.parse import unquote

import numpy as np
import pytest
from PIL import Image
from report_support import AWKWARD_NAMES, compared, faulty_chain, made_report
from support import SEGMENTER, feeds

import tracediff
from tracediff.report.html import to_html
from tracediff.report.pictures import output_pictures

CULPRIT = "/stage1/Add_1_output_0"
SOFTMAX = "/stage2/attention/Softmax_output_0"
ROWS = "#layers tbody tr"
RIGHT_EDGE = (
    "all => Math.max(...[...document.querySelectorAll(all)].map(e => e.getBoundingClientRect().right))"
)


@pytest.fixture(scope="module")
def page():
    """One for all tests, since a new one takes a second."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("there is no chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=chromium, args=["--disable-gpu", "--disable-software-rasterizer"]
        ).new_page()


@pytest.fixture
def opened(page, tmp_path):
    """Opens a report's page. Any error, dialog or request fails the test."""
    path, surprises = tmp_path / "report.html", []
    listeners = dict.fromkeys(("console", "pageerror", "dialog"), lambda event: surprises.append(event))
    listeners["request"] = lambda sent: sent.url.startswith(path.as_uri()) or surprises.append(sent.url)
    for event, listener in listeners.items():
        page.on(event, listener)

    def open_report(report, width=1366):
        path.write_text(to_html(report), encoding="utf-8")
        page.set_viewport_size({"width": width, "height": 650})
        page.emulate_media(media="screen", color_scheme="light")
        page.goto(path.as_uri())
        return page

    yield open_report
    for event, listener in listeners.items():
        page.remove_listener(event, listener)
    assert surprises == []


@pytest.fixture(scope="module")
def segmenter():
    return tracediff.compare(SEGMENTER / "float.onnx", SEGMENTER / "int8_broken.onnx", feeds(SEGMENTER, 1))


@pytest.fixture(scope="module")
def healthy():
    return tracediff.compare(SEGMENTER / "float.onnx", SEGMENTER / "int8.onnx", feeds(SEGMENTER, 1))


def focused_name(page):
    return page.evaluate("document.activeElement.querySelector('.tensor, code')?.textContent")


def is_on_screen(page, selector):
    box, size = page.locator(selector).first.bounding_box(), page.viewport_size
    return 0 <= box["y"] <= size["height"] - box["height"] and 0 <= box["x"] <= size["width"] - box["width"]


def names(page):
    return page.locator("#layers tbody tr:not([hidden]) td.tensor").all_text_contents()


def plotted(page, chart):
    read = (
        "id => Object.fromEntries(Chart.getChart(id).data.datasets.map(d => [d.label, d.data.map(p => p.y)]))"
    )
    return page.evaluate(read, chart)


def pixels(picture):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(picture.source.split(",")[1]))))


def test_sorting_puts_the_worst_first_and_scrolls_to_it(opened, segmenter):
    page, layers = opened(segmenter), segmenter.layers.set_index("tensor")
    assert names(page) == list(layers.index)
    worst = {
        "MAE": layers.mae.idxmax(),
        "SNR": layers.snr_db.round(5).idxmin(),
        "cosine": layers.cosine.idxmin(),
    }
    for column, name in (worst | dict.fromkeys(["own", "impact", "share", "cause"], CULPRIT)).items():
        page.evaluate("rows.scrollTop = 500")
        page.locator(f"th[data-name={column}]").dispatch_event("click")
        assert (names(page)[0], page.evaluate("rows.scrollTop")) == (name, 0)
    page.get_by_role("button", name="SNR").dblclick()
    assert list(layers.snr_db[names(page)]) == pytest.approx(sorted(layers.snr_db, reverse=True))


def test_the_table_works_by_keyboard(opened, segmenter):
    page, order = opened(segmenter), [row.tensor for row in segmenter.rows]
    page.get_by_role("button", name="cause").focus()
    keys = [("Tab", 0), ("Tab", 1), ("ArrowDown", 2), ("Shift+Tab", 1), ("End", -1), ("Home", 0), ("Tab", 1)]
    for key, place in [*keys, ("Enter", 1)]:
        page.keyboard.press(key)
        assert focused_name(page) == order[place]
    assert (page.inner_text("#layer-name"), is_on_screen(page, "#layer-name")) == (order[1], True)
    for key in ("Escape", "ArrowUp"):
        page.keyboard.press(key)
    assert (focused_name(page), is_on_screen(page, ROWS)) == (order[0], True)
    for key in ("End", "Tab"):
        page.keyboard.press(key)
    assert page.evaluate("document.activeElement.tagName") == "SUMMARY"


def test_the_layer_and_the_filter_survive_a_reload_and_back(opened, segmenter):
    page = opened(segmenter)
    page.fill("#filter", "stage2 SOFTMAX")
    page.locator(f"{ROWS}:not([hidden]) .op").click()
    assert unquote(page.url).endswith(f"#layer={SOFTMAX}")
    assert is_on_screen(page, "#layer-name")
    page.reload()
    assert (page.inner_text("#layer-name"), is_on_screen(page, "#layer-name")) == (SOFTMAX, True)
    marked = page.evaluate("Chart.getChart('depth').data.datasets.at(-1).data[0].x")
    assert segmenter.run["graph_order"][marked] == SOFTMAX
    assert page.inner_text("#finding").startswith("Victim")
    for link, name in (("#finding a", CULPRIT), ("#verdict a", CULPRIT)):
        page.locator(link).first.click()
        page.locator("#layer-name", has_text=name).wait_for()
        assert is_on_screen(page, "#layer-name")
    page.go_back()
    page.locator("#layer-name", has_text=SOFTMAX).wait_for()
    assert names(page) == [SOFTMAX]


def test_the_filter_points_to_a_tensor_that_was_left_out(opened, segmenter):
    page = opened(segmenter)
    page.fill("#filter", "fuse/conv")
    assert (names(page), page.inner_text("#elsewhere code")) == ([], "/decode/fuse/conv/Conv_output_0")
    assert page.inner_text("#elsewhere a") == "/decode/fuse/act/Relu_output_0"


def test_selecting_a_name_opens_nothing(opened):
    page = opened(made_report(["first", "second"]))
    page.evaluate("() => { window.waiting = []; setTimeout = (run) => waiting.push(run); }")
    name = page.locator(f"{ROWS} .tensor").last
    name.dblclick(position={"x": 20, "y": 10})
    page.evaluate("waiting.splice(0).forEach((run) => run())")
    assert (page.evaluate("String(getSelection()).trim()"), page.inner_text("#layer-name")) == (
        "second",
        "first",
    )
    page.evaluate("getSelection().empty()")
    name.click()
    page.evaluate("waiting.splice(0).forEach((run) => run())")
    assert (page.inner_text("#layer-name"), "MAE" in page.inner_text("#facts")) == ("second", True)


def test_printing_keeps_every_row_and_whole_charts_in_light_colours(opened, segmenter):
    page = opened(segmenter)
    light = page.evaluate("Chart.defaults.color")
    page.emulate_media(color_scheme="dark")
    page.check("[value=tensors]")
    assert page.evaluate("Chart.defaults.color") != light
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert page.evaluate("Chart.defaults.color") == light
    page.emulate_media(media="print")
    page.set_viewport_size({"width": 680, "height": 1000})
    frame, last = page.locator("#rows").bounding_box(), page.locator(ROWS).last.bounding_box()
    assert (len(names(page)), last["y"] + last["height"] <= frame["y"] + frame["height"] + 1) == (86, True)
    assert page.evaluate(RIGHT_EDGE, "canvas, td") <= 680


@pytest.mark.parametrize("width", [390, 600])
def test_a_narrow_window_cuts_off_no_figure_or_picture(opened, segmenter, width):
    page = opened(segmenter, width)
    assert page.evaluate(RIGHT_EDGE, "canvas, td, img, dd") <= width
    assert all(page.locator(f"{ROWS} [data-name={c}]").first.is_visible() for c in ("SNR", "share", "cause"))
    assert page.locator(".output-pictures img").first.bounding_box()["width"] > 125


def test_the_plots_show_the_reports_figures(opened, segmenter):
    page, layers = opened(segmenter), segmenter.layers.set_index("tensor")
    effects, culprit = plotted(page, "depth")["the outputs"], segmenter.run["graph_order"].index(CULPRIT)
    assert effects[-1] == pytest.approx(segmenter.verdict.snr_db, abs=0.01)
    assert effects[culprit - 1] > 30 > 10 > effects[culprit]
    page.check("[value=tensors]")
    depth = plotted(page, "depth")
    assert depth["all error so far"] == pytest.approx(list(layers.snr_db[segmenter.run["graph_order"]]))
    assert depth["culprit"] == pytest.approx([layers.own_snr_db[CULPRIT]])
    assert len(set(plotted(page, "scatter")["elements"])) <= 4  # the planted step is that coarse
    # The range is 120 times too wide, and must not squeeze the reference into one line.
    assert page.evaluate("Chart.getChart('histograms').scales.x.max") < 10
    assert page.locator("#maps img").count() == 2
    assert page.locator(".output-pictures figcaption").all_inner_texts()[:3] == [
        "Input",
        "Reference",
        "Candidate",
    ]
    assert page.inner_text(".key").startswith("class 0")
    page.locator("#depth").click(position={"x": 400, "y": 100})
    page.wait_for_url("**#layer=**")


def test_a_healthy_models_page_looks_healthy(opened, healthy):
    page = opened(healthy)
    assert min(plotted(page, "depth")["the outputs"]) > 30
    assert set(page.locator(f"{ROWS} .cause").all_text_contents()) == {"harmless"}
    assert (page.is_visible("#layer"), page.locator("#suspects a, #blocks").count()) == (False, 0)
    page.locator(f"{ROWS} .op").first.click()
    assert page.inner_text("#finding").startswith("Harmless")


def test_names_stay_text_on_the_page(opened, tmp_path):
    awkward = [*AWKWARD_NAMES, "<!--<script>", "<img src=x onerror=alert(1)>", "{{ 7 * 7 }}"]
    page = opened(compared(faulty_chain(tmp_path, awkward)))
    assert set(names(page)) == {"x", *awkward}
    assert page.inner_text("#layer-name") == awkward[1]
    assert page.inner_text("#answers a") == awkward[1]
    assert page.evaluate("layers.map((layer) => (open(layer), findNamed().tensor))") == names(page)


def test_the_page_works_without_a_replay(opened, tmp_path):
    page = opened(compared(faulty_chain(tmp_path, ["a", "b", "c"]), fast=True))
    assert plotted(page, "depth").keys() == {"all error so far", "open layer"}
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


@pytest.mark.parametrize("column", ["cosine", "MAE"])
def test_a_layer_with_no_finite_value_sorts_as_the_worst_and_opens(opened, column):
    report = made_report(["first", "void", "last"])
    report.rows[1] = replace(report.rows[1], cosine=None, mae=None, max_abs_error=None)
    page = opened(report)
    page.get_by_role("button", name=column).click()
    assert names(page) == ["void", "last", "first"]
    page.locator(f"{ROWS} .op").first.click()
    assert "cosine" not in page.inner_text("#facts")
