"""Quantise a language model to several of llama.cpp's types every night, and promote the smallest that passes.

It needs `quantgate install-tool llama.cpp`, and texts or chats of your own.
Paths are relative to the first configured root, and `{date}` in a path is the run's date.
"""

from datetime import datetime, timedelta
from typing import Any

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, BaseOperator, Param, task_group

from airflow_plugin.operators import CompareVerdictsOperator, PromoteModelOperator
from airflow_plugin.task_groups import check_model

MODEL = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
TYPES = ["Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_0", "IQ4_XS", "Q3_K_M", "Q2_K"]
NAME_OF_THE_TRIAL = "{{ ti.xcom_pull('list_trials')[ti.map_index].pipeline.removeprefix(dag.dag_id ~ '.') }}"
TEXT = ["null", "string"]
IN_A_BACKFILL = 'A backfill drops every changed parameter, unless you tick "Override parameters on existing runs".'
"""It goes with a parameter that has no section, since the form shows only those without a click."""

PARAMS = {
    "model": Param(MODEL, f"A causal model from the Hub, its folder, or a float .gguf. {IN_A_BACKFILL}", type="string"),
    "evaluation_data": Param("chats.jsonl", "Texts or chats.", type="string", section="Inputs"),
    "calibration_data": Param(None, "Other text, for an importance matrix.", type=TEXT, section="Inputs"),
    "types": Param(
        TYPES[:4], "What to try.", type="array", items={"enum": TYPES}, examples=TYPES, minItems=1, section="Sweep"
    ),
    "slice_by": Param(None, "Columns whose values are each judged too.", type=TEXT, section="Gate"),
    "max_drop": Param(None, "Budgets by metric. Empty is kl_divergence=0.01.", type=TEXT, section="Gate"),
}


class ListTrials(BaseOperator):
    """Each type has a history of its own."""

    def execute(self, context: Any) -> list[dict[str, str]]:
        return [
            {"mode": mode, "pipeline": f"{self.dag_id}.{mode}"} for mode in dict.fromkeys(context["params"]["types"])
        ]


class ChooseType(BaseOperator):
    """A model's name in the comparison begins with its type."""

    def execute(self, context: Any) -> str:
        return str(context["ti"].xcom_pull("compare", key="summary")["smallest_passing"]).partition(",")[0]


with DAG(
    "nightly_language_model",
    schedule="0 3 * * *",
    start_date=datetime(2026, 1, 1),
    params=PARAMS,
    default_args={"retries": 2, "retry_delay": timedelta(seconds=30)},
    doc_md=__doc__,
    tags={"quantgate"},
) as dag:
    options: dict[str, Any] = {name: dag.param(name) for name in PARAMS if name != "types"}
    options |= {"dataset": options.pop("evaluation_data"), "calibration": options.pop("calibration_data")}
    options |= {"task": "language_model", "format": "gguf", "group_id": None}

    @task_group
    def trial(mode: str, pipeline: str) -> Any:
        """The export and the importance matrix are made once, and the other trials reuse them."""
        own: dict[str, Any] = {"mode": mode, "pipeline": pipeline, "map_index_template": NAME_OF_THE_TRIAL}
        return check_model(**options, **own, fail_if_rejected=False).verdict

    verdicts: Any = trial.expand_kwargs(ListTrials(task_id="list_trials").output)
    chosen = ChooseType(task_id="choose_type")
    # The trials that have a verdict are compared. One that has none still fails the run.
    CompareVerdictsOperator(task_id="compare", verdicts=verdicts, trigger_rule="all_done") >> chosen
    verdicts >> EmptyOperator(task_id="every_trial_ran")
    # The winner's results are reused. This makes it the DAG's own night, and holds it to the promoted version.
    checked = check_model(**options, mode=chosen.output)
    dag.get_task("export").set_upstream(chosen)
    PromoteModelOperator(task_id="promote", model=checked.model, verdict=checked.verdict)
