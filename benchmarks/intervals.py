"""How often a model whose true drop equals its budget passes, and how often healthy slices raise an alarm."""

import os
from concurrent.futures import ProcessPoolExecutor

from airflow_plugin.core.tasks.table import TASKS
from benchmarks.measuring import report
from tests.support.simulation import SCENARIOS, false_alarm_rate, false_pass_rate

NIGHTS = int(os.environ.get("QUANTGATE_BENCHMARK_NIGHTS", 1000))


def run(folder):
    with ProcessPoolExecutor() as pool:
        passes = {
            f"{name} {metric.label.name}": [
                pool.submit(false_pass_rate, name, metric, scenario, NIGHTS // 4 if place else NIGHTS)
                for scenario in SCENARIOS.values()
            ]
            for name, task in TASKS.items()
            for place, metric in enumerate(task.metrics)
        }
        alarms = {name: pool.submit(false_alarm_rate, name, NIGHTS // 5) for name in TASKS}
        report(f"Passes in {NIGHTS:,} nights, or a quarter for later metrics, with: {'; '.join(SCENARIOS)}")
        for name, rates in passes.items():
            report(f"{name}: {' | '.join(f'{rate.result():.1%}' for rate in rates)}")
        for name, rate in alarms.items():
            report(f"{name}, alarms among 50 slices in {NIGHTS // 5:,} nights: {rate.result():.1%}")
