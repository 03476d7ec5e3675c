"""The page for labelling, in a real browser."""

import csv

import numpy as np
import pytest
import soundfile

from tests.support.pages import screenshot
from tests.support.texts import sentences, tokenizer

pytestmark = pytest.mark.slow
HOSTILE = '</script><img src=x onerror="document.title=1">'


def page_for(quantgate, browser, data, classes, **options):
    """The models disagree on every sample."""
    scores = np.random.default_rng(0).normal(size=(data.summary["count"], classes))
    sides = {"reference": quantgate.npz("before", y=scores), "candidate": quantgate.npz("after", y=-scores)}
    arguments = {**sides, "unlabelled": data, "to_label": quantgate.folder / "list.csv", **options}
    quantgate.evaluate(**arguments)
    page = browser.new_page()
    page.goto((quantgate.folder / "list.html").as_uri())
    return page, arguments


def saved(page):
    with page.expect_download() as download:
        page.keyboard.press("s")
    with download.value.path().open(encoding="utf-8-sig") as file:
        return download.value.path(), [row["label"] for row in csv.DictReader(file)]


def test_rows_are_labelled_by_keyboard_among_many_classes_whose_names_stay_text(quantgate, browser, tmp_path):
    (tmp_path / "classes.txt").write_text("\n".join([*"abcdefghijk", HOSTILE]))
    (tmp_path / "rows.csv").write_text("\n".join(["height,weight", *(f"{row}.5,{row}.25" for row in range(6))]))
    data = quantgate.dataset(source=tmp_path / "rows.csv", classes=tmp_path / "classes.txt")
    page, arguments = page_for(quantgate, browser, data, 12)
    assert "height" in page.inner_text("#sample")
    first = page.locator("#choices button").first.inner_text()[1:]
    for key in ("1", "ArrowRight", "/"):
        page.keyboard.press(key)
    page.keyboard.type(HOSTILE)
    page.keyboard.press("Enter")
    screenshot(page, "labelling_rows")
    path, labels = saved(page)
    assert (labels, page.title().startswith("Label")) == ([first, "", HOSTILE, "", "", ""], True)
    assert quantgate.evaluate(**arguments, labelled=path).summary["labelled"] == 2


def test_a_text_gets_any_number_of_classes(quantgate, browser, tmp_path):
    (tmp_path / "texts.txt").write_text("\n".join(texts := sentences(4)))
    data = quantgate.dataset(source=tmp_path / "texts.txt", tokenizer=tokenizer(tmp_path / "tokenizer.json"))
    page, arguments = page_for(quantgate, browser, data, 3, task="multilabel")
    assert page.inner_text("#sample") in texts
    for key in ("0", "1", "2", "1", "Enter", "Enter"):
        page.keyboard.press(key)
    path, labels = saved(page)
    assert labels == ["0;2", "none", "", ""]
    assert quantgate.evaluate(**arguments, labelled=path).summary["labelled"] == 2


def test_a_sound_is_played(quantgate, browser, tmp_path):
    (tmp_path / "clips").mkdir()
    for number in range(3):
        soundfile.write(tmp_path / f"clips/{number}.wav", np.sin(np.arange(8000) / (number + 2)) / 2, 16_000)
    page, _ = page_for(quantgate, browser, quantgate.dataset(source=tmp_path / "clips", sample_rate=16_000), 2)
    assert page.locator("audio").evaluate("sound => sound.play().then(() => sound.duration)") == 0.5
