"""DAGs that put the operators through what the examples do not."""

import os
import signal
from datetime import timedelta
from pathlib import Path

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.providers.standard.operators.hitl import ApprovalOperator
from airflow.sdk import DAG, Asset, BaseNotifier, task

from airflow_plugin.operators import (
    EvaluateQuantizationOperator,
    LoadTestOperator,
    LogToMlflowOperator,
    PrepareDatasetOperator,
    PromoteModelOperator,
    PruneStoreOperator,
    QualityGateOperator,
    QuantizeModelOperator,
    RollBackModelOperator,
    SampleCalibrationOperator,
    StartServerOperator,
    StopServerOperator,
)
from airflow_plugin.task_groups import LOAD_TEST_POOL, check_model, evaluate_models, record_in_shards

RETRYING = {"retries": 2, "retry_delay": timedelta(seconds=1)}

with DAG("templating", params={"count": 5, "name": "pool"}, default_args={"seed": 3, **RETRYING}):
    pool = PrepareDatasetOperator(
        task_id="prepare", source="demo/{{ params.name }}.npz", shape="{{ [8, 8] }}", count="{{ None }}"
    )
    SampleCalibrationOperator(task_id="jinja", dataset=pool.output, count="{{ params.count * 2 }}")
    SampleCalibrationOperator.partial(task_id="mapped", dataset=pool.output).expand(count=[3, 4])
    PrepareDatasetOperator(task_id="dated", source="days/{date}.npz")
    PruneStoreOperator(task_id="prune", older_than_days=30, dry_run=True)

OUTSIDE = str(Path(os.environ["QUANTGATE_HOME"], "outside.npz"))
with DAG("trust", params={"path": OUTSIDE, "metric": None}, default_args=RETRYING) as dag:
    PrepareDatasetOperator(task_id="literal", source=OUTSIDE)
    PrepareDatasetOperator(task_id="param", source=dag.param("path"))
    PrepareDatasetOperator(task_id="jinja", source="{{ params['path'] | trim }}")
    PrepareDatasetOperator(task_id="relayed", source=task(lambda params: params["path"], task_id="relay")())
    vouched = task(lambda: OUTSIDE, task_id="constant")()
    PrepareDatasetOperator(task_id="vouched", source=vouched, trusted_arguments=["source"])
    PrepareDatasetOperator.partial(task_id="mapped").expand(
        source=task(lambda params: [params["path"]], task_id="fan")()
    )
    EvaluateQuantizationOperator(task_id="code", reference=OUTSIDE, candidate=OUTSIDE, metric=dag.param("metric"))

with DAG("sharded", default_args={"retries": 4, "retry_delay": timedelta(seconds=5)}):
    record_in_shards(model="heavy.tflite", dataset="rows.npz", shards=3, workers=1, max_active_tis_per_dag=1)

for ending in ("fails", "is_killed", "execution_timeout", "dagrun_timeout"):
    with DAG(f"server_{ending}", dagrun_timeout=timedelta(seconds=25) if ending == "dagrun_timeout" else None):
        start = StartServerOperator(
            task_id="start", model="heavy.tflite", lease_seconds=20 if ending == "dagrun_timeout" else 300
        )
        if ending == "is_killed":
            work = task(lambda: os.kill(os.getpid(), signal.SIGKILL), task_id="work")()
        else:
            work = LoadTestOperator(
                task_id="work",
                endpoint=start.output,
                rate=5,
                duration_seconds=300,
                dataset="absent.npz" if ending == "fails" else None,
                execution_timeout=timedelta(seconds=6) if ending == "execution_timeout" else None,
            )
        start >> work >> StopServerOperator(task_id="stop", endpoint=start.output).as_teardown(setups=start)


with DAG("endless"):
    LoadTestOperator(task_id="work", model="int8.tflite", rate=5, duration_seconds=300)

with DAG("pooled"):
    LoadTestOperator(task_id="load_test", model="int8.tflite", duration_seconds=1, pool=LOAD_TEST_POOL)


class FileNotifier(BaseNotifier):
    template_fields = ("text",)

    def __init__(self, text):
        super().__init__()
        self.text = text

    def notify(self, context):
        Path(os.environ["QUANTGATE_HOME"], f"{context['run_id']}.txt").write_text(self.text)


with DAG("told", params={"candidate": "int8.tflite", "size": 10**6}) as dag:
    checked = check_model(
        model="float.tflite",
        candidate=dag.param("candidate"),
        dataset="demo/evaluation.npz",
        max_size_bytes=dag.param("size"),
        notifier=FileNotifier("{{ quantgate.verdict }}|{{ quantgate.reason }}|{{ quantgate.link }}"),
    )
    LogToMlflowOperator(task_id="log", verdict=checked.verdict)  # There is no MLflow to log to.


with DAG("on_a_device", params={"target": "board"}) as dag:
    models = {"model": "float.tflite", "candidate": "int8.tflite"}
    checked = check_model(**models, dataset="demo/evaluation.npz", target=dag.param("target"), max_p99_ms=1000)
    PromoteModelOperator(task_id="promote", model=checked.model, verdict=checked.verdict)


def notify(context):
    Path(os.environ["QUANTGATE_HOME"], "notice.txt").write_text(str(context["exception"]))


with DAG("approval", params={"budget": 0.05}, default_args=RETRYING) as dag:
    model = QuantizeModelOperator(task_id="adopt", model="int8.tflite").output
    quality = evaluate_models(reference="float.tflite", candidate=model, dataset="demo/evaluation.npz")
    gate = QualityGateOperator(
        task_id="gate", evaluation=quality.evaluation, max_accuracy_drop=dag.param("budget"), on_failure_callback=notify
    )
    approve = ApprovalOperator(
        task_id="approve", subject="Ship it?", body="{{ ti.xcom_pull('gate', key='summary').reason }}"
    )
    gate >> approve >> PromoteModelOperator(task_id="promote", model=model, verdict=gate.output)

with DAG("sounds", params={"task": None}) as dag:
    windows = PrepareDatasetOperator(
        task_id="prepare", source="sounds", sample_rate=16_000, preprocess="tests.support.own_code:log_mel_windows"
    ).output
    models = {"reference": "ad01_fp32.tflite", "candidate": "ad01_int8.tflite"}
    quality = evaluate_models(**models, dataset=windows, task=dag.param("task"), slice_by=["line"])
    QualityGateOperator(task_id="gate", evaluation=quality.evaluation, fail_if_rejected=False)

with DAG("roll_back"):
    RollBackModelOperator(task_id="roll_back", pipeline="p")

with DAG("pages", params={"outputs": "outputs.npz"}) as dag:
    evaluation = EvaluateQuantizationOperator(
        task_id="evaluate", reference="{{ params.outputs }}", candidate="rounded.npz"
    )
    QualityGateOperator(task_id="gate", evaluation=evaluation.output, min_sqnr_db=30)

with DAG("labelling"):
    sides = {"reference": "before.npz", "candidate": "after.npz"}
    evaluation = EvaluateQuantizationOperator(
        task_id="evaluate", **sides, unlabelled="unlabelled.npz", labelled="labels"
    )
    QualityGateOperator(task_id="gate", evaluation=evaluation.output)

with DAG("after_promotion", schedule=Asset("quantgate.promoted.approval")):
    EmptyOperator(task_id="deploy", outlets=[Asset("quantgate.new_weights")])
