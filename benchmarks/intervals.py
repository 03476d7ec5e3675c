"""How often a model whose true drop equals its budget passes, and how many samples or labels a harmless one needs."""

import os
from concurrent.futures import ProcessPoolExecutor

from airflow_plugin.core.tasks.table import TASKS
from benchmarks.measuring import report
from tests.support import simulation
from tests.support.simulation import POOLS_AT_THE_BUDGET, SCENARIOS, Pool

NIGHTS = int(os.environ.get("QUANTGATE_BENCHMARK_NIGHTS", 1000))


def with_labels(workers):
    passes = {
        f"{name} {metric.label.name}": [
            workers.submit(simulation.false_pass_rate, name, metric, scenario, NIGHTS // 4 if place else NIGHTS)
            for scenario in SCENARIOS.values()
        ]
        for name, task in TASKS.items()
        for place, metric in enumerate(task.metrics)
    }
    alarms = {name: workers.submit(simulation.false_alarm_rate, name, NIGHTS // 5) for name in TASKS}
    report(f"Passes in {NIGHTS:,} nights, or a quarter for later metrics, with: {'; '.join(SCENARIOS)}")
    for name, rates in passes.items():
        report(f"{name}: {' | '.join(f'{rate.result():.1%}' for rate in rates)}")
    for name, rate in alarms.items():
        report(f"{name}, alarms among 50 slices in {NIGHTS // 5:,} nights: {rate.result():.1%}")


def harmless(workers):
    rates = {name: workers.submit(simulation.harmless_pass_rate, name, 1000, NIGHTS // 5) for name in TASKS}
    needed = {name: workers.submit(simulation.samples_for_most_to_pass, name, NIGHTS // 10) for name in TASKS}
    for name in TASKS:
        report(
            f"A harmless {name}: {rates[name].result():.0%} pass on 1,000 samples, and 80% on {needed[name].result()}"
        )


def without_labels(workers):
    rates = {
        name: workers.submit(simulation.passes_with_labels, pool, NIGHTS) for name, pool in POOLS_AT_THE_BUDGET.items()
    }
    for name, rate in rates.items():
        report(f"At the budget, labelling in rounds until it passes. {name}: {rate.result():.1%}")
    for disagreeing, drop in ((0.005, 0.001), (0.02, 0.002), (0.06, 0.003)):
        pool = Pool(50_000, disagreeing, drop)
        rates = {
            count: workers.submit(simulation.passes_with_labels, pool, NIGHTS, [count])
            for count in (0, 100, 200, 500, 1000)
        }
        passes = ", ".join(f"{rate.result():.0%} with {count} labels" for count, rate in rates.items())
        report(f"Of 50,000 samples, {disagreeing:.1%} differ, and the drop is {drop:.1%}: {passes}")


def run(folder):
    with ProcessPoolExecutor() as workers:
        for part in (without_labels, harmless, with_labels):
            part(workers)
