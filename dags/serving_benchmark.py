"""Measure a quantised model's serving speed against its float twin: their ratio, a curve, and the highest rate.

Paths are relative to the first configured root, and `{date}` in a path is the run's date.
"""

from datetime import datetime, timedelta

from airflow.sdk import DAG, Asset, Param

from airflow_plugin.operators import (
    ExportModelOperator,
    LoadTestOperator,
    QualityGateOperator,
    QuantizeModelOperator,
    RecordOutputsOperator,
    SampleCalibrationOperator,
)
from airflow_plugin.task_groups import LOAD_TEST_POOL

try:
    from airflow.sdk import AssetOrTimeSchedule, CronTriggerTimetable
except ImportError:  # Airflow 3.1
    from airflow.timetables.assets import AssetOrTimeSchedule  # type: ignore[assignment]
    from airflow.timetables.trigger import CronTriggerTimetable  # type: ignore[assignment]

LIMIT = ["null", "number"]
IN_A_BACKFILL = 'A backfill drops every changed parameter, unless you tick "Override parameters on existing runs".'
"""It goes with a parameter that has no section, since the form shows only those without a click."""

PARAMS = {
    "model": Param("demo/model.keras", f"A .keras file or a SavedModel. {IN_A_BACKFILL}", type="string"),
    "data": Param("demo/pool.npz", "Samples to calibrate on and to send.", type="string", section="Inputs"),
    "server": Param(
        "auto", "auto prefers TensorFlow Serving.", enum=["auto", "embedded", "tensorflow_serving"], section="Load"
    ),
    "batch_size": Param(1, "Samples in each request.", type="integer", minimum=1, maximum=1024, section="Load"),
    "seconds": Param(3, "Length of each measurement.", type="number", minimum=1, maximum=3600, section="Load"),
    "concurrencies": Param(
        "1,2,4,8", "The points of the curve.", type="string", pattern=r"^\d+(, ?\d+)*$", section="Load"
    ),
    "search_p99_ms": Param(
        20, "Find the highest rate within this p99.", type=LIMIT, exclusiveMinimum=0, section="Load"
    ),
    "max_latency_ratio": Param(
        1.5, "Quantised over float median latency.", type=LIMIT, exclusiveMinimum=0, section="Gate"
    ),
    "max_p99_ms": Param(None, "Highest 99th percentile latency.", type=LIMIT, exclusiveMinimum=0, section="Gate"),
}

with DAG(
    "serving_benchmark",
    schedule=AssetOrTimeSchedule(
        timetable=CronTriggerTimetable("0 4 * * *", timezone="UTC"), assets=Asset("quantgate.new_model")
    ),
    start_date=datetime(2026, 1, 1),
    params=PARAMS,
    default_args={"retries": 2, "retry_delay": timedelta(seconds=30)},
    doc_md=__doc__,
    tags={"quantgate"},
) as dag:
    samples = SampleCalibrationOperator(task_id="sample", dataset=dag.param("data"), count=200).output
    saved = ExportModelOperator(task_id="export", model=dag.param("model"), format="saved_model").output
    baseline = ExportModelOperator(task_id="export_float", model=saved, format="tflite").output
    candidate = QuantizeModelOperator(task_id="quantize", model=saved, calibration=samples).output
    recording = RecordOutputsOperator(task_id="record", model=candidate, dataset=samples).output

    # With `model`, the servers live within this one task, so it works on any executor.
    load_test = LoadTestOperator(
        task_id="load_test",
        model=candidate,
        baseline_model=baseline,
        dataset=samples,
        recording=recording,
        server=dag.param("server"),
        batch_size=dag.param("batch_size"),
        duration_seconds=dag.param("seconds"),
        sweep_concurrency=dag.param("concurrencies"),
        search_p99_ms=dag.param("search_p99_ms"),
        fail_if_invalid=False,
        pool=LOAD_TEST_POOL,
    ).output
    QualityGateOperator(
        task_id="gate",
        load_test=load_test,
        max_latency_ratio=dag.param("max_latency_ratio"),
        max_p99_ms=dag.param("max_p99_ms"),
    )
