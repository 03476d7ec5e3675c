"""Try several modes and calibration sizes, and name the smallest model that passes.

Paths are relative to the first configured root, and `{date}` in a path is the run's date.
"""

from datetime import datetime, timedelta
from typing import Any

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, Asset, BaseOperator, Param, task_group

from airflow_plugin.operators import CompareVerdictsOperator
from airflow_plugin.task_groups import check_model

try:
    from airflow.sdk import AssetOrTimeSchedule, CronTriggerTimetable
except ImportError:  # Airflow 3.1
    from airflow.timetables.assets import AssetOrTimeSchedule  # type: ignore[assignment]
    from airflow.timetables.trigger import CronTriggerTimetable  # type: ignore[assignment]

MODES = ["int8", "int16", "dynamic", "float16"]
NAME_OF_THE_TRIAL = "{{ ti.xcom_pull('list_trials')[ti.map_index].pipeline.removeprefix(dag.dag_id ~ '.') }}"
TEXT, NUMBER = ["null", "string"], ["null", "number"]
TASKS = ["classification", "binary", "multilabel", "regression", "anomaly", "embedding", "segmentation", "detection"]


def one_of(*choices: str) -> dict[str, Any]:
    return {"type": TEXT, "enum": [None, *choices], "values_display": {"null": "(empty)"}}


IN_A_BACKFILL = 'A backfill drops every changed parameter, unless you tick "Override parameters on existing runs".'
"""It goes with a parameter that has no section, since the form shows only those without a click."""

PARAMS = {
    "model": Param("demo/model.keras", f"A .keras file or a SavedModel. {IN_A_BACKFILL}", type="string"),
    "evaluation_data": Param("demo/evaluation.npz", "Arrays, a table or images.", type="string", section="Inputs"),
    "calibration_data": Param("demo/pool.npz", "The pool to sample from.", type="string", section="Inputs"),
    "task": Param(None, "The kind of model. Empty is a classifier.", **one_of(*TASKS), section="Task"),
    "threshold": Param(None, "The score from which a sample is positive.", type=NUMBER, section="Task"),
    "decoder": Param(None, "A detector's outputs.", **one_of("boxes", "tflite", "yolo"), section="Task"),
    "slice_by": Param(None, "Columns whose values are each judged too.", type=TEXT, section="Task"),
    "group_by": Param(None, "A column that marks samples that belong together.", type=TEXT, section="Task"),
    "modes": Param(
        MODES, "What to try.", type="array", items={"enum": MODES}, examples=MODES, minItems=1, section="Sweep"
    ),
    "calibration_counts": Param(
        "20,200", "Sizes to try for int8 and int16.", type="string", pattern=r"^\d+(, ?\d+)*$", section="Sweep"
    ),
    # Only this default can name a device, as the id of an SSH connection. A run's parameters cannot.
    "target": Param(
        None, "Where the model is judged: tflite-micro, or empty for the worker.", type=TEXT, section="Sweep"
    ),
    "max_accuracy_drop": Param(
        None, "Empty is 1%: a point of top-1, or 1% of another metric.", type=TEXT, section="Gate"
    ),
    "max_drop": Param(None, "Budgets by metric, such as auc=0.005,recall=2%.", type=TEXT, section="Gate"),
}


class ListTrials(BaseOperator):
    """Each mode at each size. The other two modes use no calibration, and so are tried once."""

    def execute(self, context: Any) -> list[dict[str, Any]]:
        counts = sorted({int(count) for count in context["params"]["calibration_counts"].split(",")})
        usable = ("int8", "int16") if context["params"]["target"] == "tflite-micro" else MODES
        return [
            {"mode": mode, "count": count, "pipeline": f"{self.dag_id}.{mode}{suffix}"}
            for mode in dict.fromkeys(context["params"]["modes"])
            if mode in usable
            for count, suffix in (
                [(count, f"-{count}") for count in counts] if mode in ("int8", "int16") else [(1, "")]
            )
        ]


with DAG(
    "quantization_sweep",
    schedule=AssetOrTimeSchedule(
        timetable=CronTriggerTimetable("0 6 * * 0", timezone="UTC"), assets=Asset("quantgate.new_model")
    ),
    start_date=datetime(2026, 1, 1),
    params=PARAMS,
    default_args={"retries": 2, "retry_delay": timedelta(seconds=30)},
    doc_md=__doc__,
    tags={"quantgate"},
) as dag:
    options: dict[str, Any] = {name: dag.param(name) for name in PARAMS if name not in ("modes", "calibration_counts")}
    options |= {"dataset": options.pop("evaluation_data"), "calibration": options.pop("calibration_data")}

    @task_group
    def trial(mode: str, count: int, pipeline: str) -> Any:
        """What the trials have in common is made once, and the others reuse it."""
        own: dict[str, Any] = {"mode": mode, "calibration_count": count, "pipeline": pipeline}
        own["map_index_template"] = NAME_OF_THE_TRIAL
        return check_model(**options, **own, requests=500, fail_if_rejected=False, group_id=None).verdict

    verdicts: Any = trial.expand_kwargs(ListTrials(task_id="list_trials").output)
    # The trials that have a verdict are compared. One that has none still fails the run.
    CompareVerdictsOperator(task_id="compare", verdicts=verdicts, trigger_rule="all_done")
    verdicts >> EmptyOperator(task_id="every_trial_ran")
