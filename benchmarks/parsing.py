"""What the example DAGs add to the import of airflow.sdk."""

import subprocess
import sys

from benchmarks.measuring import ROOT, middle, report

SCRIPT = """
import runpy, sys, time
start = time.perf_counter()
from airflow.sdk import DAG, Asset, AssetOrTimeSchedule, BaseOperator, CronTriggerTimetable, Param, task_group
imported = time.perf_counter()
for path in sys.argv[1:]:
    runpy.run_path(path)
print(imported - start, time.perf_counter() - imported)
"""


def run(folder):
    command = [sys.executable, "-c", SCRIPT, *sorted((ROOT / "dags").glob("*.py"))]
    times = [[float(word) for word in subprocess.check_output(command).split()[-2:]] for _ in range(7)]
    airflow, own = (middle(column) for column in zip(*times, strict=True))
    report(f"the example DAGs add {own:.2f} s to the {airflow:.2f} s of airflow.sdk")
