"""A verdict as Markdown, short enough for a pull request or a chat."""

import re
from collections.abc import Iterator

from airflow_plugin.core.documents.verdict import VerdictSummary
from airflow_plugin.core.report.text import printable, summary_rows
from airflow_plugin.core.wording.numbers import show

_MARKUP = re.compile(r"[\\`*\[\]<>|~&$#]|(?<![^\W_])_|_(?![^\W_])|\.(?=[^\W\d])")
"""What can start markup within a line, or make a name look like a host's. An underscore between two letters cannot."""
_BECOMES_A_LINK = re.compile(r"(?<=@)|(?<=:)(?=\S*[/:])|(?<=www)(?=\.)|(?<=#)(?=\d)", re.IGNORECASE)
"""The places that make a mention, an address, an emoji or an issue's number of plain text, even if it is escaped."""
_WORD_JOINER = "\u2060"


def verdict_markdown(summary: VerdictSummary) -> str:
    return "\n".join(_lines(summary.without_samples())) + "\n"


def headline_markdown(headline: str, reason: str) -> str:
    return f"## {_as_text(headline)}\n\n**Reason:** {_as_text(reason)}\n"


def _lines(summary: VerdictSummary) -> Iterator[str]:
    yield headline_markdown(summary.headline, summary.reason)
    yield "| Result | Check | Value | Limit |\n|---|---|--:|--:|"
    for check in summary.checks:
        cells = (check.status, check.title.rstrip(","), show(check.value, check.unit), check.limit_in_words)
        yield f"| {' | '.join(map(_as_text, cells))} |"
    yield ""
    for label, text in summary_rows("gate", summary.to_json()):
        if label not in ("verdict", "reason"):
            yield f"- **{_as_text(label[0].upper() + label[1:])}:** {_as_text(text)}"


def _as_text(text: str) -> str:
    """Make sure that names from users' files are shown as they are, and do nothing."""
    one_line = printable(" ".join(text.split()))
    return _MARKUP.sub(r"\\\g<0>", _BECOMES_A_LINK.sub(_WORD_JOINER, one_line))
