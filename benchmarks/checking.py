"""`quantgate check`, the first time and again, against one plain script that converts, runs and compares."""

import contextlib
import sqlite3
import subprocess
import sys
from datetime import datetime

import numpy as np

from airflow_plugin.demo.examples import copy_example_dags
from airflow_plugin.demo.local_airflow import LocalAirflow
from benchmarks.measuring import ROOT, forget_everything, in_turn, middle, quantgate, ratio, report, seconds
from benchmarks.recording import keras_mobilenet

DEMO_FILES = ("model.keras", "pool.npz", "evaluation.npz")


def compare(name, model, pool, dataset):
    script = [sys.executable, "-P", ROOT / "benchmarks/plain_check.py", model, pool, dataset]
    words = ["check", "--model", model, "--calibration", pool, "--dataset", dataset, "--no-fail-if-rejected"]
    times = in_turn(
        plain=lambda: seconds(lambda: subprocess.run(script, check=True, capture_output=True)),
        first=lambda: quantgate(*words, keep=True).seconds,
        again=lambda: quantgate(*words, keep=True).seconds,
        as_a_night=lambda: quantgate(*words, "--pipeline", "nightly").seconds,
    )
    forget_everything()
    report(
        f"{name}: the first check takes {middle(times['first']):.1f} s, {ratio(times['first'], times['plain'])} the "
        f"script; the second {middle(times['again']):.1f} s, or {middle(times['as_a_night']):.1f} s with a pipeline"
    )


def as_a_dag(folder):
    """The tasks of a first night, without the start of `airflow dags test` itself, against one check of the same."""
    airflow = LocalAirflow(folder / "airflow", {"QUANTGATE_ROOTS": str(folder)})
    with airflow.preparing():
        copy_example_dags(airflow.dags, replace=True)

    def night():
        airflow.run("dags", "test", "nightly_tflite", "--dagfile-path", str(airflow.dags / "nightly_tflite.py"))
        forget_everything()
        with contextlib.closing(sqlite3.connect(airflow.home / "airflow.db")) as database:
            start, end = database.execute(
                "SELECT min(start_date), max(end_date) FROM task_instance "
                "WHERE run_id = (SELECT run_id FROM dag_run ORDER BY id DESC)"
            ).fetchone()
        return (datetime.fromisoformat(end) - datetime.fromisoformat(start)).total_seconds()

    model, pool, dataset = (folder / "demo" / name for name in DEMO_FILES)
    words = ["--model", model, "--calibration", pool, "--dataset", dataset, "--requests", 1000, "--concurrency", 2]
    times = in_turn(dag=night, check=lambda: quantgate("check", *words, "--pipeline", "nightly").seconds)
    report(f"a first night takes {middle(times['dag']):.0f} s as a DAG, {ratio(times['dag'], times['check'])} a check")


def run(folder):
    (demo := folder / "demo").mkdir()
    subprocess.run([sys.executable, "-m", "airflow_plugin.demo.train_keras", demo], check=True, capture_output=True)
    compare("the demo", *(demo / name for name in DEMO_FILES))
    as_a_dag(folder)
    random = np.random.default_rng(0)
    for name, count in (("pool", 200), ("evaluation", 1000)):
        images = random.uniform(-1, 1, (count, 224, 224, 3)).astype("f")
        np.savez(folder / f"{name}.npz", image=images, label=random.integers(1000, size=count))
    compare("MobileNetV2 on 1,000 images", keras_mobilenet(folder), folder / "pool.npz", folder / "evaluation.npz")
