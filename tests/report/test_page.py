"""The page, in a real browser."""

import itertools
import re
import shutil
from dataclasses import replace
from urllib.parse import unquote

import numpy as np
import pytest
from faulty_models import (
    BOXES,
    compare_counted,
    compare_detector,
    compare_masked,
    compare_nan,
    compare_wrong_input,
)
from report_support import AWKWARD_NAMES, compared, faulty_chain, lost_epsilon, made_report
from support import SEGMENTER, feeds

import tracediff
from tracediff.diagnosis.result import StreamResult
from tracediff.report.html import to_html

pytestmark = pytest.mark.slow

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
        page = playwright.chromium.launch(
            executable_path=chromium, args=["--disable-gpu", "--disable-software-rasterizer"]
        ).new_page()
        yield page


@pytest.fixture
def opened(page, tmp_path):
    """Opens a report's page, or else the one in `tmp_path`. Any error, dialog or request fails the test."""
    path, surprises = tmp_path / "report.html", []
    listeners = dict.fromkeys(("console", "pageerror", "dialog"), lambda event: surprises.append(event))
    listeners["request"] = lambda sent: sent.url.startswith(path.as_uri()) or surprises.append(sent.url)
    for event, listener in listeners.items():
        page.on(event, listener)

    def open_report(report=None, width=1366):
        if report:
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
    return page.locator(f"{ROWS} td.tensor").all_text_contents()


def plotted(page, chart):
    read = (
        "id => Object.fromEntries(Chart.getChart(id).data.datasets.map(d => [d.label, d.data.map(p => p.y)]))"
    )
    return page.evaluate(read, chart)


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
    page.locator(f"{ROWS} .op").click()
    assert unquote(page.url).endswith(f"#layer={SOFTMAX}")
    assert is_on_screen(page, "#layer-name")
    page.reload()
    assert (page.inner_text("#layer-name"), is_on_screen(page, "#layer-name")) == (SOFTMAX, True)
    marked = page.evaluate("Chart.getChart('depth').data.datasets.at(-1).data[0].x")
    assert segmenter.run["graph_order"][marked - 1] == SOFTMAX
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


def test_no_width_hides_a_figure_or_scrolls_the_page_sideways(opened, segmenter):
    wide = {
        "module": "encoder.stages.0.layers.11.attention",
        "baseline_snr_db": -12.3,
        "ops": "LayerNormalization+Reshape",
    }
    page = opened(replace(segmenter, rows=[replace(row, **wide) for row in segmenter.rows]))
    for width in (360, 600, 761, 960, 961, 1201, 1600):
        page.set_viewport_size({"width": width, "height": 650})
        page.evaluate("drawAll()")
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate(RIGHT_EDGE, "canvas, td, img, dd, #canvas") <= width
        assert page.evaluate(
            "[...document.querySelectorAll('.scroll')].every(e => e.scrollWidth <= e.clientWidth)"
        )
        for table, column in itertools.product(("#layers", "#outputs"), ("cosine", "MAE")):
            assert page.locator(f"{table} td[data-name={column}]").first.is_visible()
        assert page.locator(".output-pictures img").first.bounding_box()["width"] > 125


def test_the_plots_show_the_reports_figures(opened, segmenter):
    page, layers = opened(segmenter), segmenter.layers.set_index("tensor")
    effects, culprit = plotted(page, "depth")["the outputs"], segmenter.run["graph_order"].index(CULPRIT)
    assert effects[-1] == pytest.approx(segmenter.verdict.snr_db, abs=0.01)
    assert effects[culprit - 1] > 30 > 10 > effects[culprit]
    page.check("[value=tensors]")
    depth = plotted(page, "depth")
    assert depth["all error so far"] == pytest.approx(list(layers.snr_db[segmenter.run["graph_order"]]))
    assert depth["culprit: own SNR or impact"] == pytest.approx([layers.own_snr_db[CULPRIT]])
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
    assert (page.is_visible("#layer"), page.locator("#suspects a").count()) == (False, 0)
    assert (
        re.findall(
            r"blame|culprit|victim|suspect|\u25b2",
            page.inner_text("body") + page.text_content("#drawing"),
            re.I,
        )
        == []
    )
    page.locator(f"{ROWS} .op").first.click()
    assert page.inner_text("#finding").startswith("Harmless")


def test_names_stay_text_on_the_page(opened, tmp_path):
    awkward = [*AWKWARD_NAMES, "<!--<script>", "<img src=x onerror=alert(1)>", "{{ 7 * 7 }}"]
    page = opened(compared(faulty_chain(tmp_path, awkward)))
    assert set(names(page)) == {"x", *awkward}
    assert page.inner_text("#layer-name") == awkward[1]
    assert page.inner_text("#answers a") == awkward[1]
    assert set(page.locator("#drawing .node title").all_text_contents()) == {"x", *awkward}
    assert page.evaluate("layers.map((layer) => (open(layer), findNamed().tensor))") == names(page)


def test_the_page_works_without_a_replay(opened, tmp_path):
    page = opened(compared(faulty_chain(tmp_path, ["a", "b", "c"]), fast=True))
    assert plotted(page, "depth").keys() == {"all error so far", "open layer"}
    assert "--layer" in page.inner_text("#note")


@pytest.mark.parametrize("column", ["cosine", "MAE"])
def test_a_layer_with_no_finite_value_sorts_as_the_worst_and_opens(opened, column):
    report = made_report(["first", "void", "last"])
    report.rows[1] = replace(report.rows[1], cosine=None, mae=None, max_abs_error=None)
    page = opened(report)
    page.get_by_role("button", name=column).click()
    assert names(page) == ["void", "last", "first"]
    page.locator(f"{ROWS} .op").first.click()
    assert "cosine" not in page.inner_text("#facts")


def facts(page):
    return dict(zip(*(page.locator(f"#facts {tag}").all_inner_texts() for tag in ("dt", "dd")), strict=True))


def cells(page, table, column):
    return page.locator(f"{table} td[data-name={column}]").all_inner_texts()


def write_page(cli, folder):
    """Only the command keeps all the values that a page shows."""
    models = folder / "float.onnx", folder / "faulty.onnx"
    cli("compare", *models, "-i", folder / "x.npy", "--html", folder / "report.html")


def test_a_detectors_page_has_both_sides_boxes_and_a_culprit_that_looks_guilty(opened, cli, tmp_path):
    compare_detector(tmp_path)
    write_page(cli, tmp_path)
    page = opened()
    reference, candidate = page.locator("#outputs figure").all()
    frame = reference.locator("img").bounding_box()
    drawn = [
        box.evaluate("box => ['x', 'y', 'width', 'height'].map(key => box[key].baseVal.value)")
        for box in reference.locator("rect").all()
    ]
    expected = np.hstack([BOXES[:, :2], BOXES[:, 2:] - BOXES[:, :2]])
    assert np.array(sorted(drawn)) * 320 / frame["width"] == pytest.approx(expected, abs=1)
    assert (candidate.locator("img").count(), candidate.locator("rect").count()) == (1, 0)
    assert "Boxes and scores share one scale" in page.inner_text("#answers")
    assert (page.inner_text("#layer-name"), facts(page)["own SNR"]) == ("found", "0.0 dB")
    assert (page.locator("#maps img").count(), "Conv+Clip" in cells(page, "#layers", "op")) == (0, True)
    page.check("[value=tensors]")
    assert max(plotted(page, "depth")["culprit: own SNR or impact"]) < 25


def test_the_page_marks_where_nan_begins(opened, tmp_path):
    page = opened(compare_nan(tmp_path))
    marker = page.evaluate(
        "Chart.getChart('depth').config.plugins.filter(p => p.id == 'marker').map(p => p.x)"
    )
    assert (marker, len(plotted(page, "depth")["NaN or infinite"])) == ([3], 2)
    assert (facts(page)["NaN or infinite values"], "cosine" in facts(page)) == (
        "16 in all samples, which begin here",
        False,
    )
    assert "NaN begins" in page.text_content("#drawing .node.at-fault")
    assert len(plotted(page, "scatter")["NaN or infinite, drawn on top"]) == 16
    assert list(plotted(page, "channels").values()) == [[25] * 8]  # two rows of eight
    assert page.locator("#maps figcaption").last.inner_text().endswith("NaN or infinite")
    assert {cells(page, table, c)[0] for table in ("#layers", "#outputs") for c in ("cosine", "MAE")} == {
        "NaN/inf"
    }
    assert "-200" not in page.inner_text("body")


def test_the_page_opens_where_a_flawless_looking_culprits_harm_shows(opened):
    page = opened(lost_epsilon())
    assert page.inner_text("#layer-name") == "unit"
    assert plotted(page, "depth")["culprit: own SNR or impact"] == [2, 2]
    page.locator(f"{ROWS} .op").first.click()
    assert (page.inner_text("#finding a"), facts(page)["own SNR"]) == ("unit", "200.0 dB")
    assert {cells(page, "#layers", column)[0] for column in ("cosine", "SNR", "own", "share")} == {"see #2"}
    assert "see #2" in page.text_content("#drawing .node.chosen")


def test_counted_outputs_get_no_decibels_and_their_culprit_no_green_band(opened, tmp_path):
    page = opened(compare_counted(tmp_path))
    assert plotted(page, "depth")["the loss so far"] == [0, 100, 100, 100]
    assert (cells(page, "#layers", "impact"), "impact" in facts(page)) == ([], False)
    assert "sensitive" in page.inner_text("#finding")
    page.check("[value=tensors]")
    assert min(plotted(page, "depth")["culprit: own SNR"]) > 30
    assert page.evaluate("Chart.getChart('depth').config.plugins.map(p => p.id)") == []


def test_a_wrong_input_blames_no_layer_and_says_what_to_do(opened, tmp_path):
    page = opened(compare_wrong_input(tmp_path))
    assert page.locator("#answers dt").all_inner_texts() == ["Where", "Why", "To do"]
    assert (page.is_visible("#layer"), page.locator(".culprit, .at-fault, .warning").count()) == (False, 0)
    assert page.locator("#layers th:is([data-name=own], [data-name=share], [data-name=cause])").count() == 0
    assert re.findall("blame|culprit|--preprocess", page.inner_text("body"), re.I) == []


def test_every_masked_culprit_is_named_with_its_real_figures_and_printed_with_its_plots(
    opened, cli, tmp_path
):
    compare_masked(tmp_path, 14)
    write_page(cli, tmp_path)
    page, masked = opened(), {f"masked{n}" for n in range(14)}
    assert set(page.locator("#culprits a").all_inner_texts()) == masked
    assert set(cells(page, "#culprits", "SNR")) == {"0.0"}
    assert (facts(page)["cosine"], np.min(plotted(page, "channels")["undefined"][:6])) == (
        "0.0000",
        pytest.approx(100),
    )
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    page.emulate_media(media="print")
    assert set(page.locator(".layer h2").all_inner_texts()) == masked
    is_drawn = "c => c.offsetWidth > 0 && c.getContext('2d').getImageData(0, 0, c.width, c.height).data.some(Boolean)"
    assert (
        page.evaluate(f"[...document.querySelectorAll('.layer canvas')].map({is_drawn})") == [True] * 3 * 14
    )
    page.evaluate("dispatchEvent(new Event('afterprint'))")
    assert page.locator(".layer").count() == 1


def test_the_filter_finds_any_text_that_the_table_shows(opened, segmenter):
    page = opened(segmenter)
    for name, texts in [
        (names(page)[n], page.locator(ROWS).nth(n).locator("td").all_text_contents()) for n in (0, 3)
    ]:
        for text in texts:
            page.fill("#filter", text)
            assert name in names(page)
    page.fill("#filter", "victim of #1")
    assert names(page) == [row.tensor for row in segmenter.rows if row.role == "victim"]


def test_a_link_to_a_missing_layer_says_so(opened, segmenter):
    page = opened(segmenter)
    for name, links in (("<b>nowhere", 0), ("/decode/fuse/conv/Conv_output_0", 1)):
        page.evaluate("name => { location.hash = `layer=${name}`; }", name)
        page.locator("#missing-name", has_text=name).wait_for()
        assert (is_on_screen(page, "#missing"), page.is_visible("#layer")) == (True, False)
        assert page.locator("#missing a").count() == links  # to the layer that counts its error
    page.keyboard.press("Escape")
    assert not page.is_visible("#missing")


def test_escape_closes_the_layer_wherever_the_focus_is(opened, segmenter):
    page = opened(segmenter)
    for selector in ("h1", "#filter", "#scatter", "#views input"):
        assert page.is_visible("#layer")
        page.locator(selector).first.click()
        page.keyboard.press("Escape")
        assert not page.is_visible("#layer")
        page.locator("#answers a").first.click()
    page.keyboard.press("Escape")
    assert (page.evaluate("document.activeElement.textContent"), is_on_screen(page, "#answers a")) == (
        CULPRIT,
        True,
    )
    page.reload()
    assert not page.is_visible("#layer")


def test_each_term_is_explained_once_where_it_first_appears(opened, segmenter):
    page = opened(segmenter)
    read = """[...document.querySelectorAll('main > section:not([hidden])')].map(section => [
        section.innerText.replace(section.querySelector('.terms')?.innerText, ''),
        [...section.querySelectorAll('dfn')].map(term => term.innerText)])"""
    terms = ["LOCALIZED", "SNR", "IoU", "Cosine", "MAE", "Impact", "Victim", "Harmless", "Layer", "Channel"]
    for _ in ("with a layer open", "with none"):
        sections = page.evaluate(read)
        for term in terms:
            used = [n for n, (text, _) in enumerate(sections) if re.search(rf"\b{term}s?\b", text, re.I)]
            assert [n for n, (_, defined) in enumerate(sections) if term in defined] == used[:1], term
        assert any("coarse" in term for _, defined in sections for term in defined)
        page.keyboard.press("Escape")


def test_a_stream_is_plotted_and_marked_where_it_parts_from_single_steps(opened):
    curve = [[0, 40.0, 41.0], [10, 30.0, None], [20, 10.0, 39.0]]
    page = opened(made_report(["a"], stream=StreamResult(["new=old"], 30, 40.0, 15.0, 20, curve)))
    assert plotted(page, "curve") == {"the stream": [40, 30, 10], "one step alone": [41, 39]}
    assert page.evaluate("Chart.getChart('curve').config.plugins.at(-1).x") == 20


def drawn_layers(page):
    return set(page.locator("#drawing .node title").all_text_contents())


def test_the_graph_opens_at_the_culprit_and_leads_to_each_row(opened, segmenter):
    page = opened(segmenter)
    near = {CULPRIT, "/stage1/mlp/fc2/Add_output_0", "/stage1/Transpose_1_output_0"}
    assert (near <= drawn_layers(page), SOFTMAX in drawn_layers(page)) == (True, False)
    frame, box = (page.locator(name).bounding_box() for name in ("#canvas", "#drawing .node.at-fault"))
    assert 0 < box["y"] - frame["y"] < frame["height"] - box["height"]
    heats = page.evaluate(
        "Object.fromEntries(root.parts.map(p => [p.label, +getComputedStyle(p.face.children[2]).fillOpacity]))"
    )
    assert heats["stage1"] > 10 * heats["stage2"]
    page.click("#close-all")
    assert not near & drawn_layers(page)
    page.locator("#drawing .block", has_text="stage2").click()
    closed = page.locator("#drawing .block[aria-expanded=false]", has_text=re.compile("attention| to "))
    while closed.count():
        closed.first.press("Enter")
    page.locator("#drawing .node", has_text=SOFTMAX).click()
    assert (page.inner_text("#layer-name"), page.inner_text("#layers .chosen .tensor")) == (SOFTMAX, SOFTMAX)
    page.keyboard.press("Escape")
    assert page.evaluate("document.activeElement.querySelector('title').textContent") == SOFTMAX
    page.keyboard.press("Enter")
    page.click("#to-table")
    assert (focused_name(page), is_on_screen(page, "#layers .chosen")) == (SOFTMAX, True)


def test_the_graph_draws_the_models_edges(opened, tmp_path):
    page = opened(compare_nan(tmp_path))
    edges = page.evaluate(
        "root.edges.map(edge => edge.map(place => root.parts[place].layer.tensor).join(' '))"
    )
    assert set(edges) == {"x length", "x unit", "length unit", "unit y"}
    assert page.locator("#drawing .edge").count() == len(edges)


def test_a_large_model_gets_few_boxes_and_rows_at_a_time(opened):
    tensors = [f"/encoder/layer.{n // 25}/part{n}/Add" if n < 300 else str(n) for n in range(5000)]
    page = opened(made_report(tensors))
    count = "const count = p => p.layer ? 1 : p.parts.reduce((n, q) => n + count(q), 0); count(root)"
    assert (page.evaluate(count), names(page)) == (5000, tensors[:150])
    page.evaluate("rows.scrollTop = 1e6")
    page.locator(ROWS).nth(299).wait_for()
    page.evaluate("open(layers[500])")
    assert ("500" in drawn_layers(page), page.locator("#drawing .face").count() < 100) == (True, True)
    page.click("#to-table")
    assert focused_name(page) == "500"
    page.fill("#filter", "699 conv")
    assert "699" in names(page)
    page.fill("#filter", "/part")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert names(page) == tensors[:300]
