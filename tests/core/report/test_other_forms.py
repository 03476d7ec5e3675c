"""A verdict as Markdown and as JUnit XML, read back by other people's parsers."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from markdown_it import MarkdownIt

from tests.support.outputs import evaluate

NAMES = [
    "<img src=x> **bold** _x_ `code` [link](x) | ~~gone~~ &amp; \\ ]]>",
    "https://example.com www.example.com @team a@example.com #12",
    "two\n\n# lines\x07",
]


def files_of(quantgate, name="y", **limits):
    label = np.arange(40) % 2
    evaluation = evaluate(quantgate, {name: np.eye(2)[label]}, {name: np.eye(2)[label] + 0.1}, label)
    verdict = quantgate.gate(evaluation=evaluation, **limits)
    return Path(verdict.uri, "report.md").read_text(), ElementTree.parse(Path(verdict.uri, "junit.xml"))


def tokens_of(markdown):
    blocks = MarkdownIt("gfm-like").parse(markdown)
    return [*blocks, *(token for block in blocks for token in block.children or ())]


@pytest.mark.parametrize("name", NAMES)
def test_markup_in_a_name_stays_text(quantgate, name):
    markdown, junit = files_of(quantgate, name, min_sqnr_db={name: 90})
    plain, _ = files_of(quantgate, min_sqnr_db={"y": 90})
    assert [token.type for token in tokens_of(markdown)] == [token.type for token in tokens_of(plain)]
    text = "".join(token.content for token in tokens_of(markdown) if token.type == "text").replace("\u2060", "")
    assert " ".join(name.split()).replace("\x07", "\\x07") in text
    assert "@team" not in markdown
    assert name.replace("\x07", "\\x07") in junit.find(".//failure[@type='fail']").text


@pytest.mark.parametrize(("allowed", "failures", "skipped"), [(False, "1", "1"), (True, "0", "2")])
def test_junit_fails_exactly_when_the_model_may_not_ship(quantgate, allowed, failures, skipped):
    """The check of the classes cannot tell, and is skipped either way."""
    markdown, junit = files_of(quantgate, allow_inconclusive=allowed)
    suite = junit.find("testsuite")
    assert (suite.get("failures"), suite.get("skipped")) == (failures, skipped)
    assert int(suite.get("tests")) == markdown.count("\n| ") - 1
    assert markdown.startswith("## Inconclusive")
