"""The chain as tasks. tests/scheduler runs it."""

import runpy
from types import SimpleNamespace

import pytest
from airflow.sdk import DAG, Param

from airflow_plugin.operators import ExportModelOperator
from airflow_plugin.operators.trust import authors_interpreter
from airflow_plugin.task_groups import check_model
from tests.support.documents import ROOT, readme_dag
from tests.support.running import refused

pytestmark = pytest.mark.slow
FILES = {"model": "model.keras", "calibration": "pool.npz", "dataset": "data.npz"}
SHARED = "prepare_dataset prepare_tuning sample_calibration export quantize gate promote "
SHARED += "quality.evaluate quality.compare_with_promoted "
RELEASED_TASK_IDS = {
    "nightly_pytorch": SHARED + "quality.record_reference quality.record_candidate load_test",
    "nightly_tflite": SHARED
    + "export_float serving.start_server serving.load_test serving.stop_server "
    + " ".join(
        f"quality.record_{side}.{task}"
        for side in ("reference", "candidate")
        for task in ("list_shards", "shard", "join")
    ),
}


@pytest.mark.parametrize("name", RELEASED_TASK_IDS)
def test_the_example_dags_keep_their_task_ids(name):
    assert set(runpy.run_path(str(ROOT / f"dags/{name}.py"))["dag"].task_ids) >= set(RELEASED_TASK_IDS[name].split())


def test_the_readmes_dag_has_at_most_eight_lines_after_its_imports():
    assert len([line for line in readme_dag().splitlines() if line and not line.startswith("from ")]) <= 8


def test_where_a_task_runs_can_be_said_for_all_and_for_one():
    own = {"quantize": {"queue": "large", "executor_config": {"image": "converter"}}}
    with DAG("placed") as dag:
        check_model(**FILES, requests=100, shards=2, server_tasks=True, python="/env", queue="ml", task_arguments=own)
    queues = {task.task_id: task.queue for task in dag.tasks}
    assert (queues.pop("check.quantize"), set(queues.values())) == ("large", {"ml"})
    assert dag.get_task("check.quantize").executor_config == {"image": "converter"}
    assert {task.partial_kwargs["python"] if task.is_mapped else task.python for task in dag.tasks} == {"/env"}


def test_two_checks_fit_in_one_dag():
    with DAG("twice") as dag:
        for mode in ("int8", "int16"):
            check_model(**FILES, mode=mode, group_id=mode)
    assert {"int8.quality.evaluate", "int16.gate"} <= set(dag.task_ids)


def test_a_misspelt_option_or_task_is_refused_when_the_dag_is_parsed():
    with DAG("wrong"), refused('did you mean "max_accuracy_drop"?'):
        check_model(**FILES, max_acuracy_drop=0.1)
    with DAG("wrong"), refused('task_arguments names "quantise"'):
        check_model(**FILES, task_arguments={"quantise": {}})


def test_the_readmes_dag_has_a_start_date_without_which_switching_it_on_would_start_no_run():
    assert "start_date=" in readme_dag()


def test_only_the_author_names_an_interpreter():
    arguments = {"model": "model.keras", "format": "tflite"}
    with DAG("interpreters", params={"python": Param("/env")}) as dag:
        assert authors_interpreter(ExportModelOperator(task_id="own", python="/env", **arguments), {"x": 1}) == "/env"
        for number, python in enumerate([dag.param("python"), "{{ params.python }}", "{{ dag_run.conf.python }}"]):
            with refused("python is for the DAG's author to set"):
                task = ExportModelOperator(task_id=f"chosen_{number}", python=python, **arguments)
                authors_interpreter(task, {"python": "/bin/sh"})


@pytest.mark.parametrize("given_to", ["the DAG", "the group"])
def test_a_notifier_joins_the_teams_own_callback_and_tells_of_a_lost_worker(given_to):
    told, own = [], {"on_failure_callback": lambda context: told.append("the team")}
    with DAG("told", default_args=own if given_to == "the DAG" else {}) as dag:
        before = ExportModelOperator(task_id="before", model="model.keras", format="tflite")
        more = {"requests": 100, "shards": 2, "server_tasks": True} | (own if given_to == "the group" else {})
        check_model(**FILES, notifier=lambda context: told.append(context["quantgate"].verdict), **more)
    for task in (task for task in dag.tasks if task is not before):
        told.clear()
        for callback in task.on_failure_callback:  # As the DAG processor calls them, with no exception.
            callback(
                {"task": task, "ti": SimpleNamespace(dag_id="told", run_id="r", task_id=task.task_id, map_index=-1)}
            )
        assert told == ["the team", "error"], task.task_id
    assert len(before.on_failure_callback) == (given_to == "the DAG")


@pytest.mark.parametrize("more", [{}, {"shards": 2, "server_tasks": True}])
def test_long_stages_wait_for_the_preflight_and_timings_for_each_other(more):
    with DAG("ordered") as dag:
        check_model(**FILES, requests=100, group_id=None, **more)
    after_the_preflight = dag.get_task("preflight").get_flat_relative_ids(upstream=False)
    assert {name for name in dag.task_ids if name.startswith(("quantize", "quality"))} <= after_the_preflight
    assert "quality.evaluate" in dag.get_task("speed").upstream_task_ids
    assert any("load_test" in name for name in dag.get_task("speed").get_flat_relative_ids(upstream=False))
