import json
import re

import pytest

from airflow_plugin.web.frame import NoSuchPageError
from airflow_plugin.web.nights import night_page, trend_page
from airflow_plugin.web.versions import VersionPages
from tests.support.pages import opened
from tests.support.running import refused

pytestmark = pytest.mark.slow
REASON = "<b>It misreads sevens</b>"


def text_of(page):
    return " ".join(re.sub(r"<[^>]*>", " ", page.html.partition("<main>")[2]).split())


def test_the_pages_and_the_command_say_what_is_live_since_when_and_what_was_withdrawn(quantgate, nights, browser):
    for scale in (1, 1.1, 1.1, 1.1):
        nights.run(scale)
    published = json.loads((quantgate.root / "promotions/p/00000002.json").read_text())["published_at"]
    assert f"Version 2 is live since {published[:16].replace('T', ' ')} UTC." in text_of(trend_page(nights.site))
    VersionPages(nights.site, "p").roll_back(1, live=2, reason=REASON, user="admin")
    for scale in (1, 1.2):
        nights.run(scale)

    page = opened(browser, "versions", VersionPages(nights.site, "p").listing(1, may_roll_back=True).html)
    fourth, third, second, first = page.locator(".card").all_inner_texts()
    assert ("live" in fourth, "withdrawn" in second, "last confirmed on 2026-03-04" in second) == (True, True, True)
    assert re.search(rf"A rollback to version 1 on [-\d]+ [:\d]+ UTC by admin, in Airflow: {REASON}", third)
    assert "by the DAG p, triggered by admin" in first
    assert all(word in first for word in ("model.onnx", "onnx, int8", "On the night of 2026-03-01", "the worker"))

    listed = json.loads(quantgate.main("history", "--json")[1])["nights"]
    expected = [(1, False), (2, True), (2, True), (2, True), (3, False), (4, False)]
    assert [(night["version"], night["rolled_back"]) for night in listed] == expected
    assert ["It was withdrawn on" in night_page(nights.site, "p", night["date"]).html for night in listed] == [
        is_withdrawn for _, is_withdrawn in expected
    ]
    trend = opened(browser, "trend_after_a_rollback", trend_page(nights.site).html)
    assert trend.locator("figure").first.locator("circle.withdrawn").count() == 3
    assert trend.inner_text(".publication").partition(". ")[0] in quantgate.main("history")[1]
    opened(browser, "rollback", VersionPages(nights.site, "p").confirmation(1).html)


def test_a_rollback_withdraws_nothing_that_its_sender_has_not_seen_and_a_second_click_does_nothing(nights):
    for scale in (1, 1.1, 1.2):
        nights.run(scale)
    with refused("version 3 has been published meanwhile"):
        VersionPages(nights.site, "p").roll_back(1, live=2, reason="why", user="admin")
    outcomes = [VersionPages(nights.site, "p").roll_back(1, live=3, reason="why", user="admin") for _ in range(2)]
    assert [outcome and outcome.version for outcome in outcomes] == [4, None]
    first, fourth = ((nights.quantgate.root / f"promoted/p/{number}/model.onnx").read_bytes() for number in (1, 4))
    assert first == fourth


def test_a_version_can_be_compared_with_a_night_that_failed(nights, browser):
    nights.run(1)
    nights.run(1.1, max_size_bytes=10)
    page = opened(browser, "side_by_side", VersionPages(nights.site, "p").comparison("1", "2026-03-02").html)
    assert page.inner_text("h1") == "Version 1 and the night of 2026-03-02"
    assert re.search(r"Verdict\s+Pass.*\sFail", page.inner_text("table"))
    assert page.locator("table").last.locator("th").all_inner_texts() == ["Model", "Settings"]


def test_a_version_that_another_dag_judged_is_that_dags(nights):
    nights.run(1, dag_id="other")
    nights.run(1.1)
    pages = VersionPages(nights.site, "p")
    listing = text_of(pages.listing(1, may_roll_back=True))
    assert ("Another DAG made it" in listing, "other," in listing, "Roll back" in listing) == (True, False, False)
    for reach in (pages.downloads, pages.report, lambda version: pages.roll_back(version, 2, "why", "admin")):
        with pytest.raises(NoSuchPageError):
            reach(1)
