"""The report page, driven in headless Chromium; and users' names in it, in DOT and in the trace."""

import functools
import json
import re
import shutil
import subprocess
from collections import OrderedDict
from xml.etree import ElementTree

import poptile
import pytest
import torch
from playwright.sync_api import expect, sync_playwright
from torch import nn

BROWSERS = ["chromium", "chromium-browser", "google-chrome"]
MARKUP = '</script><b>"\\'
X = torch.zeros(8, 64)


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, BROWSERS)), None)
    assert path, f"these tests need one of {BROWSERS} on the PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def open_page(browser, tmp_path):
    """Opens a page's text. Any message, error or request of that page fails the test."""
    context, faults = browser.new_context(offline=True), []
    context.set_default_timeout(20_000)

    def open_text(html, is_framed=False):
        path = tmp_path / "page.html"
        path.write_text(html, encoding="utf-8")
        page = context.new_page()
        page.on("console", lambda message: faults.append(message.text))
        page.on("pageerror", faults.append)
        page.on("request", lambda r: r.url == path.as_uri() or faults.append(r.url))
        page.goto(path.as_uri())
        view = page.frame_locator("iframe") if is_framed else page
        view.locator("body[data-ready]").wait_for()
        return view

    yield open_text
    context.close()
    assert not faults


def mlp(middle="act"):
    layers = {"up": nn.Linear(64, 256), middle: nn.Tanh(), "down": nn.Linear(256, 16)}
    return nn.Sequential(OrderedDict(layers)).eval()


def review(options=None, model=None, x=X):
    return poptile.inferenceModel(model or mlp(), options).review(x)


def on_chip(tmp_path, toml):
    (tmp_path / "chip.toml").write_text(toml)
    return poptile.Options().target(tmp_path / "chip.toml")


def assert_figures(page, report):
    figures = page.locator("data").evaluate_all("all => all.map(x => [x.dataset.key, x.value])")
    assert {"cycles.total", "memory.max_tile_bytes", "peak_share"} <= dict(figures).keys()
    for key, value in figures:
        parts = [int(part) if part.isdigit() else part for part in key.split(".")]
        assert float(value) == functools.reduce(lambda node, part: node[part], parts, report), key
    expect(page.locator("[data-key='cycles.total']")).to_have_text(f"{report['cycles']['total']:,}")


def column(page, number):
    return page.locator(f"#layers tbody td:nth-child({number})").all_inner_texts()


def lit(page, pane):
    return page.locator(f"#{pane} .lit").all_inner_texts()


def test_the_figures_are_those_of_the_json_report(open_page):
    model = poptile.inferenceModel(mlp())
    model(X)
    page, report = open_page(model.review().html()), model.report()
    assert_figures(page, report)
    expect(page.locator("#verdict")).to_have_text("Fits")
    layers = sorted(report["layers"], key=lambda layer: -layer["cycles"])
    names = [layer["scope"] or "(top module)" for layer in layers]
    assert column(page, 1) == names
    assert column(page, 3) == [f"{layer['cycles']:,}" for layer in layers]
    assert page.locator("#costliest button").all_inner_texts() == names[:3]
    assert re.search(r"(up|down)\.weight\tf32\[.*\]\tweight", page.locator("#peak").inner_text())


def test_the_page_says_that_one_round_of_a_loop_counts(open_page):
    class Halving(nn.Module):
        def forward(self, x):
            return torch.while_loop(lambda h: h.max() > 1, lambda h: (h / 2,), (x,))

    compiled = review(model=Halving())
    page = open_page(compiled.html())
    assert_figures(page, compiled.report())
    expect(page.locator("#rounds")).to_contain_text("only one round")
    assert page.locator("[data-key='loops.0.round_cycles']").count() == 1


def test_the_table_sorts_and_filters(open_page):
    page = open_page(review().html())
    head = page.locator("#layers th button", has_text="Multiply-adds")
    head.press("Enter")
    assert column(page, 5)[:2] == [f"{8 * 64 * 256:,}", f"{8 * 256 * 16:,}"]
    head.press("Enter")
    assert column(page, 1)[-1] == "up"
    page.get_by_label("Filter").fill("dow")
    assert column(page, 1) == ["down"]


def test_an_op_or_a_line_lights_up_what_it_became(open_page):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(64, 64), nn.Linear(64, 64)

        def forward(self, x):
            x = self.first(x)
            x = x.softmax(-1)
            return self.second(x)

    page = open_page(review(model=Model().eval()).html())
    page.locator("#pane0 [role=option]", has_text="aten.linear").last.click()
    for pane in "pane0", "pane1":
        assert lit(page, pane) and all("@second" in line for line in lit(page, pane))
    assert any("second" in line for line in lit(page, "pane2"))
    assert not any("@first" in line for line in lit(page, "pane2"))

    page.locator("#sources [role=option]", has_text="softmax").click()
    assert ["Softmax(" in line for line in lit(page, "pane1")] == [True]
    page.keyboard.press("ArrowUp")
    assert lit(page, "pane1") and all("@first" in line for line in lit(page, "pane1"))

    page.locator("#layers td button", has_text="second").press("Enter")
    expect(page.locator("#pane0")).to_be_focused()
    assert lit(page, "pane1") and all("@second" in line for line in lit(page, "pane1"))


def test_charts_answer_to_keys_and_the_theme_changes(open_page):
    page = open_page(review(poptile.Options().finestSplit()).html())
    for chart, readout in zip(
        *(page.locator(x).all() for x in ("canvas", ".readout")), strict=True
    ):
        before = readout.inner_text()
        chart.press("ArrowRight")
        expect(readout).not_to_have_text(before)
    assert page.locator("canvas").count() == 3

    def background():
        return page.evaluate("getComputedStyle(document.body).backgroundColor")

    light = background()
    page.emulate_media(color_scheme="dark")
    assert background() != light
    page.locator("#theme").press("Enter")
    assert background() == light


def test_a_pipeline_has_figures_for_each_chip(open_page):
    pipeline = review(poptile.Options().ipus(2).deviceIterations(4))
    page = open_page(pipeline.html())
    assert_figures(page, pipeline.report())
    assert page.locator("[data-key='chips.1.idle_cycles']").count() == 1
    page.get_by_label("Chip").first.select_option("1")
    assert "down" in page.locator("#peak").inner_text()


def test_profiling_explains_a_model_that_does_not_fit(open_page, tmp_path):
    options = on_chip(tmp_path, "tiles = 2\nbytes_per_tile = 32768").enableProfiling(tmp_path / "p")
    model = poptile.inferenceModel(mlp(), options)
    with pytest.raises(poptile.Error, match="fit"):
        model(X)
    page = open_page((tmp_path / "p" / "report.html").read_text(encoding="utf-8"))
    expect(page.locator("#verdict")).to_have_text("Does not fit")
    assert_figures(page, model.review(X).report())
    assert "up" in page.locator("#peak tbody tr").first.inner_text()


def test_two_compiles_are_compared(open_page, tmp_path):
    edited = poptile.targetToml("mk2").replace("tiles = 1472", "tiles = 2")
    stock, small = review(), review(on_chip(tmp_path, edited))
    page = open_page(stock.html(against=small))
    rows = [row.split("\t") for row in page.locator("#comparison tr").all_inner_texts()]
    cycles = [f"{each.report()['cycles']['total']:,}" for each in (stock, small)]
    assert ["Cycles of a call", *cycles] in [row[:3] for row in rows]
    assert [row[:3] for row in rows if "Chip:" in row[0]] == [["Chip: tiles", "1472", "2"]]
    page.get_by_label("Show").select_option("1")
    assert_figures(page, small.report())


@pytest.fixture
def marked_up():
    """A review in which the model, a layer and a source file are named with markup."""
    names = {}
    exec(compile("def forward(self, x): return x.sin()", f"a{MARKUP[2:]}.py", "exec"), names)
    model = mlp(MARKUP).append(type("Sine", (nn.Module,), {"forward": names["forward"]})())
    return review(poptile.Options().modelName(MARKUP).skipPass("fuse_elementwise"), model)


@pytest.mark.parametrize("is_framed", [False, True], ids=["file", "notebook"])
def test_names_stay_text_in_the_page(open_page, marked_up, is_framed):
    page = open_page(marked_up._repr_html_() if is_framed else marked_up.html(), is_framed)
    expect(page.locator("#title")).to_have_text(MARKUP)
    assert MARKUP in column(page, 1)
    assert "script><b>" in page.locator("#sources").inner_text()
    assert page.locator("b").count() == 0


def test_names_stay_text_in_the_trace_and_in_graphviz(marked_up, tmp_path):
    marked_up.saveTrace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert f"Tanh {MARKUP}" in [event["name"] for event in events]
    for stage in "aten", "optimized":
        drawn = subprocess.run(
            ["dot", "-Tsvg"], input=marked_up.dot(stage), text=True, capture_output=True, check=True
        )
        texts = ElementTree.fromstring(drawn.stdout).iter("{http://www.w3.org/2000/svg}text")
        assert not drawn.stderr and any(json.dumps(MARKUP) in (x.text or "") for x in texts)
