"""A history of any length, without running a model."""

import datetime
import random

from airflow_plugin.core.base.host import describe_host
from airflow_plugin.core.documents.history import KeyFigures, Night, Promotion, Provenance
from airflow_plugin.core.history.dag_results import DagResults
from airflow_plugin.core.history.nights import History

DAG = "nightly_tflite"


def fill(store, count, dag_id=DAG):
    provenance = Provenance(
        model="0" * 64, data="1" * 64, settings={"mode": "int8"}, libraries={"numpy": "2"}, host=describe_host()
    )
    for day in range(count):
        date, drop = str(datetime.date(2016, 1, 1) + datetime.timedelta(day)), random.uniform(0, 0.008)
        figures = KeyFigures(
            samples=10_000,
            candidate_top1=0.9 - drop,
            drop=drop,
            budget=0.01,
            size_bytes=45_000 + day,
            p99_ms=2 + random.random(),
        )
        verdict = {"verdict": "pass", "accepted": True, "reason": "This night is made up."}
        History(store, dag_id).add(
            Night(
                pipeline=dag_id,
                date=date,
                figures=figures,
                provenance=provenance,
                changes=[],
                artifact="",
                dag_id=dag_id,
                **verdict,
            )
        )
        entry = Promotion(version=day + 1, date=date, model_digest="", model="", verdict="")
        (store.root / "promotions" / dag_id / f"{day + 1:08d}.json").write(entry.to_bytes())
    DagResults(store, dag_id).add_pipeline(dag_id)
