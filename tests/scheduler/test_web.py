import re

import numpy as np
import pytest

from tests.support.documents import ROOT, commands
from tests.support.faults import with_hard_keras_layer
from tests.support.pages import screenshot
from tests.support.running import wait_for
from tests.support.servers import serving

pytestmark = pytest.mark.slow


def test_the_connection_type_is_registered_and_its_test_button_works(site, zoo):
    kinds = site.client("admin").get("/ui/connections/hook_meta").json()
    (registered,) = [kind for kind in kinds if kind["connection_type"] == "tensorflow_serving"]
    assert set(registered["extra_fields"]) == {"protocol", "tls", "ca_certificate", "repository"}
    with serving(site.quantgate, "--model", zoo.dense(), "--port", 0) as endpoint:
        host, port = endpoint["target"].split(":")
        connection = {"connection_id": "trial", "conn_type": "tensorflow_serving", "host": host, "port": int(port)}
        assert site.api("connections/test", connection)["status"] is True


def test_every_route_needs_a_login_and_permission_for_its_dag(site, nightly):
    date = nightly.xcom("gate")["date"]
    text_by_route = {
        "trend": f"Pass on {date}",
        f"nights/nightly_tflite/{date}": "good enough to ship",
        f"runs/{nightly.run_id}/report": "good enough to ship",
        f"runs/{nightly.run_id}/tasks/quantize/-1": "Float operators",
        "pipelines/nightly_tflite": "Version 1",
        "pipelines/nightly_tflite/versions/1/download/report": "good enough to ship",
        f"runs/{nightly.run_id}/tasks/gate/-1/download/model": "TFL3",
    }
    anonymous, guest, admin = site.client(), site.client("guest"), site.client("admin")
    site.unpause("pages")
    for route, text in text_by_route.items():
        replies = [client.get(f"/quantgate/dags/nightly_tflite/{route}") for client in (anonymous, guest, admin)]
        assert [(reply.status_code, text in reply.text) for reply in replies] == [
            (401, False),
            (403, False),
            (200, True),
        ]
        # The guest may read "pages", and gets that DAG's own empty pages, whatever else the request names.
        for path in (f"pages/{route}", f"pages/{route}?dag_id=nightly_tflite"):
            reply = guest.get(f"/quantgate/dags/{path}")
            assert (reply.status_code, text in reply.text) == (200 if route == "trend" else 404, False)
            assert re.search("<h1>No (verdicts yet|such night|such pipeline|such file|report|result)</h1>", reply.text)
        for path in (f"~/{route}", f"pages/runs/..%2F..%2Fnightly_tflite/{route}"):
            reply = guest.get(f"/quantgate/dags/{path}")
            assert (reply.status_code in (403, 404, 422), text in reply.text) == (True, False)
    assert all(anonymous.get(f"/quantgate/{path}").status_code == 404 for path in ("docs", "openapi.json", ""))
    (link,) = site.api(f"{nightly.path}/taskInstances/quantize/links")["extra_links"].values()
    assert "Float operators" in admin.get(link).text
    overviews = [client.get("/quantgate/pipelines") for client in (anonymous, guest, admin)]
    assert [(reply.status_code, "nightly_tflite" in reply.text) for reply in overviews] == [
        (401, False),
        (200, False),
        (200, True),
    ]


def test_a_link_that_is_opened_logged_out_leads_through_the_login_to_the_result_and_back(site, nightly, browser):
    page = site.logged_in(browser, "admin", f"quantgate/dags/nightly_tflite/runs/{nightly.run_id}/tasks/quantize/-1")
    page.get_by_text("float operators").first.wait_for()
    screenshot(page, "result")
    assert f"Night of {nightly.xcom('gate')['date']}" in page.inner_text("nav")
    page.get_by_role("link", name=f"Run {nightly.run_id}").click()
    page.get_by_role("link", name="Quantgate report").wait_for()


def test_someone_who_may_read_one_dag_sees_its_current_try_and_nothing_of_another(site, nightly, browser):
    values = np.random.default_rng(0).normal(size=(100, 3))
    outputs = site.quantgate.npz("data/outputs", y=values)
    site.quantgate.npz("data/rounded", y=values.round(3))
    run = site.trigger("pages")
    assert run.succeeds()
    page = site.logged_in(browser, "guest", f"dags/pages/runs/{run.run_id}")
    page.get_by_role("link", name="Quantgate report").click()

    def shown(words, name):
        """Wait for the words. The page is never loaded again by hand."""
        text = page.frame_locator("iframe").locator("main", has_text=words).inner_text()
        screenshot(page, name)
        return text

    assert "no task of this run promotes it" in shown("Pass", "guest_pass")
    guest, night = site.client("guest"), f"/quantgate/dags/pages/nights/pages/{run.xcom('gate')['date']}"
    assert "<h1>Pass" in guest.get(night).text
    outputs.unlink()
    site.api("dags/pages", {"is_paused": True}, "PATCH")
    site.api(f"{run.path}/clear", {"dry_run": False})
    assert "Pass" not in shown("The run is in progress", "guest_cleared")
    assert "<h1>No verdict" in guest.get(night).text
    site.unpause("pages")
    assert run.wait() == "failed"
    text = shown("The run failed in evaluate", "guest_failed")
    assert re.search(r"evaluate\s+outputs: .*outputs.npz does not exist", text)  # The form calls it "outputs".
    assert "Pass" not in site.client("guest").get(f"/quantgate/dags/pages/runs/{run.run_id}/tasks/gate/-1").text
    page.frame_locator("iframe").get_by_role("link", name="Its log").click()
    page.wait_for_url("**/tasks/evaluate")
    page.goto(f"{site.airflow.url}/dags/pages")
    page.get_by_role("link", name="Quantgate trend").click()
    assert "Pass" not in shown("A run failed outside the gate", "guest_trend")
    page.get_by_role("link", name="Quantgate", exact=True).click()
    text = shown("One needs attention", "guest_overview")
    assert ("1 pipeline" in text, "nightly_tflite" in text) == (True, False)
    assert "pass" not in site.quantgate.main("history", "--pipeline", "pages", "--csv")[1].split(",")
    for route in ("trend", f"runs/{nightly.run_id}/report"):
        assert page.goto(f"{site.airflow.url}/quantgate/dags/nightly_tflite/{route}").status == 403


def test_a_person_triggers_from_the_form_and_opens_the_report_and_the_trend(site, nightly, browser):
    page = site.logged_in(browser, "admin", "dags/nightly_tflite")
    page.get_by_test_id("trigger-dag-button").first.click()
    page.get_by_text("A backfill drops every changed parameter").wait_for()  # It shows with no section opened.
    page.get_by_role("button", name="Gate", exact=True).click()
    for name, text in {"max_accuracy_drop": "0.04", "max_class_drop": "30%", "max_p99_ms": "9000.05"}.items():
        page.locator(f"[name=element_{name}]").clear()
        page.locator(f"[name=element_{name}]").press_sequentially(text, delay=50)
    earlier = {run.run_id for run in site.runs("nightly_tflite")}
    screenshot(page, "form")
    page.get_by_test_id("trigger-dag-submit").click()
    (run,) = wait_for(lambda: [run for run in site.runs("nightly_tflite") if run.run_id not in earlier], 60, 1)
    page.goto("about:blank")  # Watching the run would slow it down.
    assert run.succeeds()
    assert run.recomputed() == ["gate", "load-test", "preflight"]  # One of the limits is new.
    limits = {check["name"]: check["limit"] for check in run.xcom("gate")["checks"]}
    assert limits.items() >= {"max_accuracy_drop": 0.04, "max_class_drop": 0.3, "max_p99_ms": 9000.05}.items()
    page.goto(f"{site.airflow.url}/dags/nightly_tflite/runs/{run.run_id}")
    page.get_by_role("link", name="Quantgate report").click()
    assert "budget of 4 points" in page.frame_locator("iframe").locator(".reason").inner_text()
    assert "this model was version 1 already" in page.frame_locator("iframe").locator(".publication").inner_text()
    screenshot(page, "report")
    page.goto(f"{site.airflow.url}/dags/nightly_tflite")
    page.get_by_role("link", name="Quantgate trend").click()
    page.frame_locator("iframe").locator("svg circle").first.wait_for()
    screenshot(page, "trend")
    page.frame_locator("iframe").locator("svg circle").first.click()
    report = page.frame_locator("iframe").locator("main:has(.beside)")
    assert "max_accuracy_drop" in report.text_content()

    page.evaluate("document.documentElement.classList.replace('light', 'dark')")  # As Airflow's switch does.
    assert report.evaluate("main => getComputedStyle(main.parentNode).backgroundColor") == "rgb(22, 29, 45)"
    screenshot(page, "report_dark")
    page.set_viewport_size({"width": 390, "height": 800})
    page.frame_locator("iframe").get_by_role("link", name="Whole window").click()
    page.wait_for_url("**/nights/**")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_a_night_whose_plain_model_fails_is_repaired_and_promoted_and_its_report_says_how(site, digits, browser):
    with_hard_keras_layer(digits, site.data / "hard.keras")
    site.unpause("repaired")
    *trigger, _, option, _ = commands(ROOT / "docs/how-to/run-every-night.md", "airflow")[0]
    parameters = '{"model": "hard.keras", "repair": true, "requests": 100}'
    site.airflow.run(*trigger, "repaired", option, parameters)  # It has no logical date.
    (run,) = site.runs("repaired")
    assert run.succeeds()
    repair, verdict = run.xcom("quantize"), run.xcom("gate")
    assert (repair["tried"][0]["passes_gate"], repair["repaired"], verdict["verdict"]) == (False, True, "pass")
    assert repair["tuning_samples"] + verdict["figures"]["samples"] == 1000
    assert run.xcom("promote")["model_digest"] == repair["digest"]
    page = site.logged_in(browser, "admin", f"dags/repaired/runs/{run.run_id}")
    page.get_by_role("link", name="Quantgate report").click()
    report = page.frame_locator("iframe")
    report.locator("summary", has_text="Repair").click()
    report.get_by_role("img", name="The share of the budget that each trial used").scroll_into_view_if_needed()
    assert repair["reason"] in report.locator("main").inner_text()
    screenshot(page, "repair")


def test_an_inconclusive_night_passes_once_its_disagreements_are_labelled_in_the_browser(site, browser):
    """The models disagree on 1.2% of the samples, and each is right on half of those."""
    random = np.random.default_rng(0)
    truth, scores = random.integers(3, size=20_000), random.normal(size=(20_000, 3))
    for name, wrong in {"before": np.s_[:120], "after": np.s_[120:240]}.items():
        answers = truth.copy()
        answers[wrong] += 1
        site.quantgate.npz(f"data/{name}", y=scores + 9 * np.eye(3)[answers % 3])
    site.quantgate.npz("data/unlabelled", image=random.random((20_000, 8, 8), "f"))
    (site.data / "labels").mkdir()
    first = site.trigger("labelling")
    assert not first.succeeds()
    page = site.logged_in(browser, "admin", f"dags/labelling/runs/{first.run_id}")
    page.get_by_role("link", name="Quantgate report").click()
    report = page.frame_locator("iframe")
    needed = int(re.search(r"About (\d+) labels should settle it", report.locator("main").inner_text())[1])
    with page.expect_download() as listed:
        report.get_by_role("link", name="Their list").click()
    assert len(listed.value.path().read_text().splitlines()) == 1 + 240
    report.get_by_role("link", name="Label the disagreements").click()
    for _ in range(2 * needed):
        page.keyboard.press(
            str(truth[int(re.search(r"\((\d+)\)", report.locator("#progress:not(:empty)").inner_text())[1])])
        )
    screenshot(page, "labelling")
    with page.expect_download() as saved:
        page.keyboard.press("s")
    saved.value.save_as(site.data / "labels/labelled.csv")
    second = site.trigger("labelling")
    assert second.succeeds()
    assert second.xcom("gate")["labelled"] == 2 * needed
    for route in ("to-label", "to-label.csv"):
        assert site.client("guest").get(f"/quantgate/dags/labelling/runs/{first.run_id}/{route}").status_code == 403
