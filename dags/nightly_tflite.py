"""Quantise a Keras model or a SavedModel every night, and promote the `.tflite` if it is good enough to ship.

Paths are relative to the first configured root, and `{date}` in a path is the run's date.
"""

from datetime import datetime, timedelta
from typing import Any

from airflow.sdk import DAG, Asset, Param

from airflow_plugin.operators import PromoteModelOperator
from airflow_plugin.task_groups import check_model

try:
    from airflow.sdk import AssetOrTimeSchedule, CronTriggerTimetable
except ImportError:  # Airflow 3.1
    from airflow.timetables.assets import AssetOrTimeSchedule  # type: ignore[assignment]
    from airflow.timetables.trigger import CronTriggerTimetable  # type: ignore[assignment]

TEXT, NUMBER = ["null", "string"], ["null", "number"]
TASKS = ["classification", "binary", "multilabel", "regression", "anomaly", "embedding", "segmentation", "detection"]


def one_of(*choices: str) -> dict[str, Any]:
    return {"type": TEXT, "enum": [None, *choices], "values_display": {"null": "(empty)"}}


IN_A_BACKFILL = 'A backfill drops every changed parameter, unless you tick "Override parameters on existing runs".'
"""It goes with a parameter that has no section, since the form shows only those without a click."""

PARAMS = {
    "model": Param("demo/model.keras", f"A .keras file or a SavedModel. {IN_A_BACKFILL}", type="string"),
    "evaluation_data": Param("demo/evaluation.npz", "Arrays, a table or images.", type="string", section="Inputs"),
    "labels": Param(None, "A CSV, COCO JSON, or a folder of YOLO files or masks.", type=TEXT, section="Inputs"),
    "calibration_data": Param("demo/pool.npz", "The pool to sample from.", type="string", section="Inputs"),
    "classes": Param(
        None, "The path of a text file with the class names, one on each line.", type=TEXT, section="Preprocessing"
    ),
    "image_size": Param(
        None, "Such as 224, or 48x64. Empty is the model's.", type=[*TEXT, "integer"], section="Preprocessing"
    ),
    "fit": Param(None, "Empty crops the centre.", **one_of("crop", "stretch", "letterbox"), section="Preprocessing"),
    "resize": Param(
        None, "Shorter side before the crop. Empty adds 1/7.", type=["null", "integer"], section="Preprocessing"
    ),
    "divide_by": Param(
        None, "As in training: 255 scales pixels to 0–1.", type=NUMBER, exclusiveMinimum=0, section="Preprocessing"
    ),
    "label_offset": Param(0, "−1 for ImageNet TFRecords.", type="integer", section="Preprocessing"),
    "task": Param(None, "The kind of model. Empty is a classifier.", **one_of(*TASKS), section="Task"),
    "threshold": Param(None, "The score from which a sample is positive.", type=NUMBER, section="Task"),
    "decoder": Param(None, "A detector's outputs.", **one_of("boxes", "tflite", "yolo"), section="Task"),
    "slice_by": Param(None, "Columns whose values are each judged too.", type=TEXT, section="Task"),
    "group_by": Param(None, "A column that marks samples that belong together.", type=TEXT, section="Task"),
    "mode": Param(
        "int8", "What is quantised.", enum=["int8", "int16", "dynamic", "weights", "float16"], section="Quantisation"
    ),
    "calibration_count": Param(200, "Samples to calibrate on.", type="integer", minimum=1, section="Quantisation"),
    "keep_float": Param(None, "Layers to leave in float, with commas between.", type=TEXT, section="Quantisation"),
    "repair": Param(
        False,
        "Search for a model within the budgets, on 30% of the evaluation data. The rest then judges it.",
        type="boolean",
        section="Quantisation",
    ),
    # Only this default can name a device, as the id of an SSH connection. A run's parameters cannot.
    "target": Param(
        None, "Where the model is judged: tflite-micro, or empty for the worker.", type=TEXT, section="Target"
    ),
    "max_arena_bytes": Param(None, "Largest arena on tflite-micro.", type=["null", "integer"], section="Target"),
    "max_accuracy_drop": Param(
        None, "Empty is 1%: a point of top-1, or 1% of another metric.", type=TEXT, section="Gate"
    ),
    "max_drop": Param(None, "Budgets by metric, such as auc=0.005,recall=2%.", type=TEXT, section="Gate"),
    "max_slice_drop": Param(None, "How far one slice may fall. Empty is 20%.", type=TEXT, section="Gate"),
    "min_reference_accuracy": Param(None, "The score that the float model should have.", type=TEXT, section="Gate"),
    "max_class_drop": Param(None, "How far one class may fall. Empty is 20%.", type=TEXT, section="Gate"),
    "fail_on": Param(None, "Codes of warnings and findings that fail the night.", type=TEXT, section="Gate"),
    "ignore": Param(None, "Codes of warnings and default checks to turn off.", type=TEXT, section="Gate"),
    "allow_inconclusive": Param(False, "Promote when the samples are too few to tell.", type="boolean", section="Gate"),
    "max_p99_ms": Param(None, "Highest 99th percentile latency.", type=NUMBER, exclusiveMinimum=0, section="Gate"),
    "shards": Param(1, "Tasks that share each recording.", type="integer", minimum=1, maximum=256, section="Scale"),
    "concurrency": Param(2, "Requests in flight.", type="integer", minimum=1, maximum=256, section="Scale"),
    "requests": Param(1000, "Requests in the load test.", type="integer", minimum=100, section="Scale"),
}

with DAG(
    "nightly_tflite",
    # Every night, and whenever a task has this asset among its outlets.
    schedule=AssetOrTimeSchedule(
        timetable=CronTriggerTimetable("0 0 * * *", timezone="UTC"), assets=Asset("quantgate.new_model")
    ),
    start_date=datetime(2026, 1, 1),
    params=PARAMS,
    default_args={"retries": 2, "retry_delay": timedelta(seconds=30)},
    doc_md=__doc__,
    tags={"quantgate"},
) as dag:
    options: dict[str, Any] = {name: dag.param(name) for name in PARAMS}
    dataset, calibration = options.pop("evaluation_data"), options.pop("calibration_data")
    checked = check_model(dataset=dataset, calibration=calibration, server_tasks=True, group_id=None, **options)
    PromoteModelOperator(task_id="promote", model=checked.model, verdict=checked.verdict)
