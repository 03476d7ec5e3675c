"""The pages through Airflow's API server, with ten years of nights and with 200 pipelines."""

from unittest import mock

from airflow_plugin.core.history.promotions import Ledger
from airflow_plugin.core.store.locations import Location
from benchmarks.measuring import report, seconds
from tests.support.airflow_site import Site
from tests.support.made_up_nights import DAG, fill

MANY_DAGS = """
from airflow.sdk import DAG
from airflow_plugin.operators import QualityGateOperator

for number in range(199):
    with DAG(f"pipeline_{number}"):
        QualityGateOperator(task_id="gate", evaluation="evaluation.json")
"""


def run(folder):
    site = Site(folder)
    fill(store := site.quantgate.store, 3650)
    ledger = Ledger(store, DAG)
    with mock.patch.object(Location, "read", autospec=True, side_effect=Location.read) as read:
        took = seconds(lambda: (ledger.last_good("2021-06-01"), ledger.latest("2021-06-01")))
    report(
        f"finding the last good run and the promoted model reads {read.call_count} small files "
        f"and no manifest, in {took:.3f} s"
    )
    for number in range(199):
        fill(store, 365, f"pipeline_{number}")
    (site.airflow.dags / "many.py").write_text(MANY_DAGS)
    with site.airflow.preparing():
        pass
    with site.airflow:
        site.unpause("templating")
        site.unpause("pipeline_0")
        client, pages = site.client("admin"), []
        times = [seconds(lambda: client.get(f"/quantgate/dags/{DAG}/trend").raise_for_status()) for _ in range(4)]
        overview = seconds(lambda: client.get(f"/quantgate/dags/{DAG}/trend?page=0").raise_for_status())
        listing = [seconds(lambda: pages.append(client.get("/quantgate/pipelines").text)) for _ in range(4)]
    assert all("200 pipelines" in page for page in pages)
    report(f"200 pipelines of a year each are listed in {listing[0]:.2f} s, then in {max(listing[1:]):.2f} s")
    report(f"the chart of all nights answers in {overview:.2f} s the first time")
    report(f"the trend of 3,650 nights answers in {times[0]:.2f} s after a restart, then in {max(times[1:]):.2f} s")
