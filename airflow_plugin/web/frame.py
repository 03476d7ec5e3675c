"""A page, and what makes it a part of Airflow: its links, its theme, and the one script that may run in it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from markupsafe import Markup

from airflow_plugin.core.report.rendering import POLICY, render, script_and_its_source, style_sheet
from airflow_plugin.core.report.text import Row

_SCRIPT, _SCRIPT_SOURCE = script_and_its_source("frame")
_OWN_POLICY = re.compile(r'<meta http-equiv="Content-Security-Policy"[^>]*>')
_THEME = style_sheet("theme")


class PageLink(NamedTuple):
    title: str
    address: str
    is_airflows: bool = False


class Failure(NamedTuple):
    task: str
    message: str
    log: str


@dataclass(frozen=True)
class Page:
    html: str
    status: int = 200
    has_form: bool = False
    other_script: str = ""
    """The source of its own script, where it has one."""

    def with_text_after(self, mark: str, html: str) -> "Page":
        return replace(self, html=self.html.replace(mark, mark + html, 1))

    @property
    def headers(self) -> dict[str, str]:
        """The pages share Airflow's origin, so nothing else may run or post, even in a report that was forged."""
        running = f"media-src data:; connect-src 'self'; script-src {_SCRIPT_SOURCE} {self.other_script}"
        framing = "frame-ancestors 'self'; base-uri 'none'; form-action " + ("'self'" if self.has_form else "'none'")
        return {
            "Content-Security-Policy": f"{POLICY}; {running}; {framing}",
            "X-Content-Type-Options": "nosniff",
            "Referrer-Policy": "same-origin",
            "Cache-Control": "private, no-store",
        }


class NoSuchPageError(Exception):
    """Its arguments are a title and a sentence."""


def message_page(
    title: str,
    text: str,
    rows: Sequence[Row] = (),
    links: Sequence[Row] = (),
    status: int = 200,
    failures: Sequence[Failure] = (),
) -> Page:
    tone = "fail" if failures else ""
    return Page(render("message", title=title, text=text, rows=rows, links=links, failures=failures, tone=tone), status)


def framed(page: Page, links: Sequence[PageLink], date: str | None = None, watched: tuple[str, str] = ("", "")) -> Page:
    """`watched` is an address and what it answers now. The page loads again when that changes."""
    script = Markup('<script data-watch="{}" data-state="{}">').format(*watched)
    head = f"<style>{_THEME}</style>{script}{_SCRIPT}</script></head>"
    page = replace(page, html=_OWN_POLICY.sub("", page.html, 1).replace("</head>", head, 1))
    return page.with_text_after("<body><main>", render("navigation", links=links, date=date))
