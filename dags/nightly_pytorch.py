"""Quantise a PyTorch model every night, and promote the `.pt2` if it is good enough to ship.

Paths are relative to the first configured root, and `{date}` in a path is the run's date.

In the backfill form, tick "Override parameters on existing runs", or Airflow drops the parameters that you changed.
"""

from datetime import datetime, timedelta
from typing import Any

from airflow.sdk import DAG, Asset, AssetOrTimeSchedule, Context, CronTriggerTimetable, Param
from airflow.sdk.exceptions import AirflowSkipException

from airflow_plugin.operators import (
    ExportModelOperator,
    LoadTestOperator,
    PrepareDatasetOperator,
    PromoteModelOperator,
    QualityGateOperator,
    RepairQuantizationOperator,
    SampleCalibrationOperator,
)
from airflow_plugin.task_groups import LOAD_TEST_POOL, evaluate_models

MODEL = "airflow_plugin.demo.train_torch:Digits"  # It is code, so it is set here and is no parameter.
TEXT, NUMBER = ["null", "string"], ["null", "number"]
TASKS = ["classification", "binary", "multilabel", "regression", "anomaly", "embedding", "segmentation", "detection"]
PARAMS = {
    "weights": Param("demo/weights.safetensors", "A .safetensors file.", type=TEXT, section="Inputs"),
    "evaluation_data": Param("demo/evaluation.npz", "Arrays, a table or images.", type="string", section="Inputs"),
    "labels": Param(None, "A CSV, COCO JSON, or a folder of YOLO files or masks.", type=TEXT, section="Inputs"),
    "calibration_data": Param("demo/pool.npz", "The pool to sample from.", type="string", section="Inputs"),
    "classes": Param(None, "A list of class names, in the model's order.", type=TEXT, section="Preprocessing"),
    "preset": Param(
        None, "The recipe for images.", type=TEXT, enum=[None, "torchvision", "tensorflow"], section="Preprocessing"
    ),
    "task": Param(None, "The kind of model. Empty is a classifier.", type=TEXT, enum=[None, *TASKS], section="Task"),
    "threshold": Param(None, "The score from which a sample is positive.", type=NUMBER, section="Task"),
    "decoder": Param(None, "A detector's outputs.", type=TEXT, enum=[None, "boxes", "tflite", "yolo"], section="Task"),
    "slice_by": Param(None, "Columns whose values are each judged too.", type=TEXT, section="Task"),
    "group_by": Param(None, "A column that marks samples that belong together.", type=TEXT, section="Task"),
    "calibration_count": Param(200, "Samples to calibrate on.", type="integer", minimum=1, section="Quantisation"),
    "keep_float": Param(None, "Layers to leave in float, with commas between.", type=TEXT, section="Quantisation"),
    "repair": Param(
        False,
        "Search for a model within the budgets, on 30% of the evaluation data. The rest then judges it.",
        type="boolean",
        section="Quantisation",
    ),
    "max_accuracy_drop": Param(
        0.01,
        "0.01 is a point of top-1, or 1% of any other metric.",
        type="number",
        minimum=0,
        maximum=1,
        section="Gate",
    ),
    "max_drop": Param(None, "Budgets by metric, such as auc=0.005,recall=2%.", type=TEXT, section="Gate"),
    "max_slice_drop": Param(None, "How far one slice's metric may fall.", type=NUMBER, minimum=0, section="Gate"),
    "max_class_drop": Param(
        None, "How far one class's recall may fall. Empty is 0.2.", type=NUMBER, minimum=0, maximum=1, section="Gate"
    ),
    "fail_on": Param(None, "Codes of warnings and findings that fail the night.", type=TEXT, section="Gate"),
    "ignore": Param(None, "Codes of warnings and default checks to turn off.", type=TEXT, section="Gate"),
    "allow_inconclusive": Param(False, "Promote when the samples are too few to tell.", type="boolean", section="Gate"),
    "requests": Param(300, "Requests in the load test.", type="integer", minimum=100, section="Scale"),
}


def only_for_a_repair(context: Context) -> None:
    if not context["params"]["repair"]:
        raise AirflowSkipException("repair is off")


def parameters(*names: str) -> dict[str, Any]:
    return {name: dag.param(name) for name in names}


with DAG(
    "nightly_pytorch",
    schedule=AssetOrTimeSchedule(
        timetable=CronTriggerTimetable("0 2 * * *", timezone="UTC"), assets=Asset("quantgate.new_weights")
    ),
    start_date=datetime(2026, 1, 1),
    params=PARAMS,
    default_args={"retries": 2, "retry_delay": timedelta(seconds=30)},
    doc_md=__doc__,
    tags={"quantgate"},
) as dag:
    ignore = dag.param("ignore")
    task = parameters("task", "threshold", "decoder", "slice_by", "group_by")
    limits = parameters("max_accuracy_drop", "max_drop", "max_slice_drop", "max_class_drop", "fail_on", "ignore")
    data = parameters("labels", "classes", "preset")
    data |= {"source": dag.param("evaluation_data"), "group_by": "{{ params.group_by if params.repair else '' }}"}

    dataset = PrepareDatasetOperator(
        task_id="prepare_dataset", split="{{ 'evaluation' if params.repair else '' }}", **data
    ).output
    tuning = PrepareDatasetOperator(
        task_id="prepare_tuning", split="tuning", pre_execute=only_for_a_repair, **data
    ).output
    calibration = SampleCalibrationOperator(
        task_id="sample_calibration",
        dataset=dag.param("calibration_data"),
        count=dag.param("calibration_count"),
        like=dataset,
        exclude=dataset,
    ).output

    # The function runs every night, since code is not in a key. What follows is reused if its result is the same.
    reference = ExportModelOperator(
        task_id="export", model=MODEL, weights=dag.param("weights"), dataset=calibration, format="pt2", ignore=ignore
    ).output
    candidate = RepairQuantizationOperator(
        task_id="quantize",
        model=reference,
        calibration=calibration,
        dataset=tuning,
        enabled=dag.param("repair"),
        fail_if_rejected=False,  # The gate judges the closest model, so that the night has its report.
        trigger_rule="none_failed",
        **parameters("keep_float"),
        **task,
        **limits,
    ).output

    quality = evaluate_models(reference=reference, candidate=candidate, dataset=dataset, ignore=ignore, **task)
    load_test = LoadTestOperator(
        task_id="load_test",
        model=candidate,
        dataset=dataset,
        recording=quality.recording,
        requests=dag.param("requests"),
        fail_if_invalid=False,
        pool=LOAD_TEST_POOL,
    )
    load_test.set_upstream([quality.evaluation, quality.baseline_evaluation])

    verdict = QualityGateOperator(
        task_id="gate",
        evaluation=quality.evaluation,
        baseline_evaluation=quality.baseline_evaluation,
        load_test=load_test.output,
        allow_inconclusive=dag.param("allow_inconclusive"),
        **limits,
    ).output
    PromoteModelOperator(task_id="promote", model=candidate, verdict=verdict)
