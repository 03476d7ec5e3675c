"""Looking at a page in Chromium."""

import os
from itertools import product
from pathlib import Path

import numpy as np

_SMALLEST_LABEL = """Math.min(99, ...[...document.querySelectorAll('svg text')].map(
    text => parseFloat(getComputedStyle(text).fontSize) * Math.hypot(text.getScreenCTM().a, text.getScreenCTM().b)))"""
_RIGHTMOST_CELL = "Math.max(0, ...[...document.querySelectorAll('td')].map(cell => cell.getBoundingClientRect().right))"
_TEXTS_AND_BACKGROUNDS = """[...document.querySelectorAll('main *')]
    .filter(element => element.checkVisibility() && !element.matches('title, style'))
    .filter(element => [...element.childNodes].some(child => child.nodeType == Node.TEXT_NODE && child.data.trim()))
    .map(element => {
        const style = getComputedStyle(element), behind = getComputedStyle(element.closest('header, .card, body'));
        const colours = [element instanceof SVGElement ? style.fill : style.color, behind.backgroundColor];
        return colours.map(colour => colour.match(/\\d+/g).slice(0, 3).map(Number));
    })"""
_CONTROLS = "a[href]:not([tabindex='-1'], #whole), summary, select, textarea, button"
_HAS_VISIBLE_FOCUS = "element => element == document.activeElement && getComputedStyle(element).outlineStyle == 'solid'"


def opened(browser, name, html):
    """Check the page by keyboard, and at two widths in light and dark. It is returned narrow and dark."""
    page, requests = browser.new_page(), []
    page.on("request", lambda request: requests.append(request.url))
    page.set_content(html)
    assert [url for url in requests if not url.startswith("data:")] == []
    _assert_every_control_is_reached_in_order(page)
    for width, scheme in product((1400, 390), ("light", "dark")):
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(color_scheme=scheme)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate(_RIGHTMOST_CELL) <= width
        assert page.evaluate(_SMALLEST_LABEL) >= 10
        text, background = _luminance(page.evaluate(_TEXTS_AND_BACKGROUNDS)).T + 0.05
        assert (text / background if scheme == "dark" else background / text).min() >= 4.5  # WCAG's level AA.
        screenshot(page, f"{name}_{width}_{scheme}")
    return page


def opened_report(browser, name, result):
    return opened(browser, name, Path(result.uri, "report.html").read_text())


def _assert_every_control_is_reached_in_order(page):
    for control in page.locator(_CONTROLS).all():
        page.keyboard.press("Tab")
        assert control.evaluate(_HAS_VISIBLE_FOCUS)
        if control.evaluate("element => element.matches('details:not([open]) > summary')"):
            page.keyboard.press("Enter")
    assert page.locator("details:not([open])").count() == 0


def _luminance(colours):
    channels = np.array(colours) / 255
    linear = np.where(channels <= 0.04045, channels / 12.92, ((channels + 0.055) / 1.055) ** 2.4)
    return linear @ [0.2126, 0.7152, 0.0722]


def screenshot(page, name):
    if folder := os.environ.get("QUANTGATE_TEST_SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{name}.png", full_page=True)
