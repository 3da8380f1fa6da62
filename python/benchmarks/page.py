"""Measures the report pages of large models: their size, and the time until they can be used.

With a folder as its argument, it keeps the pages there, each with a screenshot.
"""

import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import poptile
import torch
import torchvision  # type: ignore[import-untyped]
import transformers
from playwright.sync_api import sync_playwright


def pages() -> Iterator[tuple[str, str]]:
    def named(name: str) -> poptile.Options:
        return poptile.Options().modelName(name)

    resnet = poptile.inferenceModel(torchvision.models.resnet50().eval(), named("ResNet-50"))
    yield "resnet50", resnet.review(torch.zeros(1, 3, 224, 224)).html()

    bert = transformers.BertForSequenceClassification(transformers.BertConfig())
    ids = torch.zeros(16, 128, dtype=torch.int64)
    yield "bert", poptile.inferenceModel(bert.eval(), named("BERT-base")).review(ids[:1]).html()

    options = named("BERT-base fine-tuning").ipus(4)
    options.Training.gradientAccumulation(len(ids))
    training = poptile.trainingModel(bert.train(), options, torch.optim.AdamW(bert.parameters()))
    yield "bert_pipeline", training.review(ids, labels=ids[:, 0].clone()).html()


def measure(folder: Path) -> None:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for name, html in pages():
            path = folder.resolve() / f"{name}.html"
            path.write_text(html, encoding="utf-8")
            page = browser.new_page(viewport={"width": 1280, "height": 900})
            start = time.perf_counter()
            page.goto(path.as_uri())
            page.locator("body[data-ready]").wait_for()
            page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
            seconds = time.perf_counter() - start
            print(f"{name}: {path.stat().st_size / 1e6:.2f} MB, drawn after {seconds:.2f} s")
            page.locator("#costliest button").first.click()
            page.evaluate("scrollTo(0, 0)")
            page.screenshot(path=path.with_suffix(".png"), full_page=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        measure(Path(sys.argv[1] if sys.argv[1:] else scratch))
