import datetime
from collections import defaultdict

import pytest

from airflow_plugin.core.history.nights import History
from airflow_plugin.web import overview
from airflow_plugin.web.run_states import DagState
from airflow_plugin.web.site import RunState
from tests.support.made_up_nights import fill
from tests.support.pages import opened

pytestmark = pytest.mark.slow


def hours_ago(hours):
    return datetime.datetime.now(datetime.UTC) - datetime.timedelta(hours=hours)


def test_the_pipelines_that_need_attention_come_first_and_say_why(quantgate, browser, monkeypatch):
    calm = DagState(is_paused=False, is_gone=False, due_at=hours_ago(-5), latest_run=None)
    troubles = {
        "late": (calm._replace(due_at=hours_ago(2)), "UTC, and has not run."),
        "paused": (calm._replace(is_paused=True, due_at=hours_ago(0.1)), "since its DAG is paused"),
        "gone": (calm._replace(is_gone=True), "file is gone"),
        "crashed": (calm._replace(latest_run=RunState("r", "failed", "2016-01-09", hours_ago(1))), "01-09 failed"),
        "waiting": (calm._replace(latest_run=RunState("r", "queued", "2016-01-09", hours_ago(2))), "still waiting"),
        "stuck": (calm._replace(latest_run=RunState("r", "running", "2016-01-09", hours_ago(25))), "has not ended"),
        "rejected": (calm, "did not pass"),
        "damaged": (calm, "cannot be read"),
    }
    states = {name: state for name, (state, _) in troubles.items()} | {
        "calm": calm,
        "about_to_start": calm._replace(due_at=hours_ago(0.1)),
        "running": calm._replace(latest_run=RunState("r", "running", "2016-01-09", hours_ago(2))),
    }
    for dag_id in [*states, "forbidden"]:
        fill(quantgate.store, 5, dag_id)
    history = History(quantgate.store, "rejected")
    history.add(history.nights()[-1].model_copy(update={"verdict": "fail", "accepted": False}))
    (quantgate.root / "promotions/damaged/00000005.json").write_text("{")
    monkeypatch.setattr(overview, "dag_states", lambda dag_ids: states)
    monkeypatch.setattr(overview, "gates_that_have_not_passed", lambda *_: defaultdict(set))

    page = opened(browser, "overview", overview.overview_page(quantgate.store, "/quantgate", states).html)
    first, others = (table.locator("tr:has(td)").all_inner_texts() for table in page.locator("table").all())
    assert page.inner_text("h1") == "8 need attention"
    assert sorted(row.split()[0] for row in first) == sorted(troubles)
    assert all(troubles[row.split()[0]][1] in row for row in first)
    assert [row.split()[0] for row in others] == ["about_to_start", "calm", "running"]
    assert all("Version 5 since 2016-01-05" in row for row in others)
