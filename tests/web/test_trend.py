import re

import numpy as np
import pytest

from airflow_plugin.core.base.wording import show
from airflow_plugin.core.execution.invocation import Result
from airflow_plugin.core.history.dag_results import DagResults, TaskTry
from airflow_plugin.core.history.nights import History
from airflow_plugin.core.report.text import summary_rows
from airflow_plugin.web.nights import trend_page
from airflow_plugin.web.runs import RunPages
from airflow_plugin.web.site import DagSite
from tests.support.made_up_nights import DAG, fill
from tests.support.pages import opened


@pytest.fixture
def site(quantgate):
    fill(quantgate.store, 70)
    return DagSite(quantgate.store, DAG, "/prefix/quantgate")


@pytest.mark.slow
def test_the_latest_night_is_in_sight_and_can_be_reached_by_finger_and_by_keyboard(site, browser):
    page = opened(browser, "trend", trend_page(site).html)
    box = page.locator("figure").first.locator("rect").last.bounding_box()
    assert box["width"] >= 24
    assert 0 < box["x"] < page.viewport_size["width"] - 24
    reached = [link.get_attribute("href") for link in page.locator("a:not([tabindex]):visible").all()[:7]]
    assert [link.removeprefix(f"/prefix/quantgate/dags/{DAG}") for link in reached] == [
        f"/prefix/dags/{DAG}",
        "/trend",
        "/prefix/quantgate/pipelines",
        f"/pipelines/{DAG}",
        f"/trend?pipeline={DAG}&page=2",
        f"/trend?pipeline={DAG}&page=0",
        f"/nights/{DAG}/2016-03-10",
    ]


def test_the_pages_cover_every_night_and_say_where_a_date_had_several_runs(quantgate, site):
    history = History(quantgate.store, DAG)
    history.add(history.nights()[0])
    spans = ["2016-02-10 to 2016-03-10", "2016-01-11 to 2016-02-09", "2016-01-01 to 2016-01-10"]
    for number, span in enumerate(spans, 1):
        html = trend_page(site, DAG, number).html
        assert span in html
        assert ("(last of 2 runs)" in html, "Earlier nights" in html) == (number == 3, number < 3)
    assert re.findall(r">(2016-\d\d-\d\d)<", trend_page(site, DAG, 0).html)[:2] == ["2016-01-01", "2016-03-10"]


def test_a_dags_own_nights_are_found_behind_many_later_ones_of_another_dag(quantgate, site):
    history = History(quantgate.store, DAG)
    history.add(history.nights()[0].model_copy(update={"dag_id": "other"}))
    DagResults(quantgate.store, "other").add_pipeline(DAG)
    html = trend_page(DagSite(quantgate.store, "other", "")).html
    assert set(re.findall(r"2016-\d\d-\d\d", re.sub("live since .{10}", "", html))) == {"2016-01-01"}


@pytest.mark.slow
def test_a_sweeps_pipelines_get_a_row_each_that_leads_to_their_trend(quantgate, site, browser):
    night = History(quantgate.store, DAG).nights()[0]
    for name in (f"{DAG}.int8-{count}" for count in (10, 100, 1000)):
        History(quantgate.store, name).add(night.model_copy(update={"pipeline": name}))
        DagResults(quantgate.store, DAG).add_pipeline(name)
    page = opened(browser, "trend_of_a_sweep", trend_page(site).html)
    assert (page.inner_text("h1"), page.locator("svg").count()) == ("4 pipelines", 0)
    assert f"{DAG}.int8-10 · 1 night" in trend_page(site, f"{DAG}.int8-10").html


def test_numbers_read_as_people_write_them():
    assert [show(value, "points") for value in (0.01, 0.02, 0.002, 0)] == [
        "1 point",
        "2 points",
        "0.20 points",
        "0 points",
    ]
    assert [show(value, "points") for value in (0.00998, 0.00001)] == ["1 point", "0.00 points"]
    assert [show(value, "ms") for value in (999.7, 0.00002, 12.34)] == ["1,000 ms", "0.00002 ms", "12.3 ms"]
    rows = summary_rows("serve", {"pid": 10860, "port": 8500, "count": 10860})
    assert rows == [("pid", "10860"), ("port", "8500"), ("count", "10,860")]


@pytest.mark.slow
def test_the_other_pages_can_be_read_on_any_screen(quantgate, site, browser):
    results, run = DagResults(quantgate.store, DAG), "scheduled__2026-03-01T00:00:00+00:00"
    results.add(TaskTry(run, "prepare", -1, 1), "dataset", quantgate.dataset(source=quantgate.npz(x=np.eye(4))))
    results.add(TaskTry(run, "export", -1, 1), "export", Result({}), error=f"model: /{'long/' * 30}x does not exist")
    for name, page, heading in [
        ("all_nights", trend_page(site, DAG, 0), "on 2016-03-10"),
        ("result", RunPages(site, run).task("prepare", -1), "prepare"),
        ("failed_task", RunPages(site, run).task("export", -1), "export failed"),
        ("no_report", RunPages(site, run).report(), "No report"),
    ]:
        assert heading in opened(browser, name, page.html).inner_text("h1")
