"""One night of the pipeline "p", on the digits."""

import datetime

from airflow_plugin.core.execution.invocation import AirflowRun


def night(quantgate, digits, file, day, backfill=False, **limits):
    airflow_run = AirflowRun("p", f"run{day}", datetime.date(2026, 3, day), backfill)
    model = quantgate.quantize(model=file)
    recording = quantgate.record(model=model, dataset=digits.data)
    evaluation = quantgate.evaluate(reference=digits.reference, candidate=recording, dataset=digits.data)
    baseline = quantgate.baseline(candidate=recording, dataset=digits.data, airflow_run=airflow_run)
    limits = {"max_accuracy_drop": 0.05} | limits
    return model, quantgate.gate(
        evaluation=evaluation, baseline_evaluation=baseline.uri, airflow_run=airflow_run, **limits
    )


def ship(quantgate, digits, file, day, **more):
    model, verdict = night(quantgate, digits, file, day, **more)
    return quantgate.promote(model=model, verdict=verdict).summary
