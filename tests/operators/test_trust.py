"""Which arguments count as chosen by whoever triggered the run. tests/scheduler shows that a real run agrees."""

import pytest
from airflow.sdk import DAG, Param, task
from airflow.sdk.definitions._internal.contextmanager import DagContext

from airflow_plugin.operators import PrepareDatasetOperator
from airflow_plugin.operators.trust import authors_values, refuse_unknown_params, untrusted_arguments
from tests.support.running import refused

pytestmark = pytest.mark.slow
CHOSEN = "/etc/passwd"


@pytest.fixture
def dag():
    with DAG("nightly", params={"path": Param("default.npz"), "count": Param(5)}) as dag:
        yield dag


def is_untrusted(as_written, rendered=CHOSEN, conf=None, argument="source"):
    operator = PrepareDatasetOperator(task_id=f"task_{len(DagContext.get_current().tasks)}", source="unused")
    conf = {"path": CHOSEN} if conf is None else conf
    return bool(untrusted_arguments(operator, {argument: as_written}, {argument: rendered}, conf))


@pytest.mark.parametrize(
    "template",
    [
        "{{ params.path }}",
        "{{ params['path'] | upper }}",
        '{{ params.get("path") }}',
        "data/{% if params.path %}a{% endif %}",
        "{{ params.values() | first }}",
        "{{ params[name] }}",
        "{{ params.copy().path }}",
        "{{ params['get']('path') }}",
        "{{ params.pop('path') }}",
        ["fixed", {"nested": "{{ params.path }}"}],
    ],
)
def test_a_template_that_reads_an_overridden_parameter_is_untrusted_whatever_it_gives(dag, template):
    assert is_untrusted(template, rendered="changed beyond recognition")
    assert not is_untrusted(template, rendered="default.npz", conf={})


@pytest.mark.parametrize("template", ["{{ dag_run.conf.x }}", "{{ run_id }}", "{{ triggering_asset_events[a] }}"])
def test_what_only_the_trigger_sets_is_always_untrusted(dag, template):
    assert is_untrusted(template, rendered="anything", conf={})


def test_the_authors_own_values_are_trusted(dag):
    assert not is_untrusted(CHOSEN)
    assert not is_untrusted("params.path and conf, outside any template")
    assert not is_untrusted("{{ params.count }}/{{ ds }}", rendered="5/2026-03-01")


def test_a_default_that_the_form_sends_back_is_trusted(dag):
    assert not is_untrusted("{{ params.path }}", rendered="default.npz", conf={"path": "default.npz", "count": 6})


def test_a_dag_param_is_untrusted_only_when_it_is_overridden(dag):
    assert is_untrusted(dag.param("path"))
    assert not is_untrusted(dag.param("count"), rendered=5)


def test_a_computed_value_is_untrusted_once_any_parameter_is_overridden_however_it_was_rewritten(dag):
    relayed = task(lambda: None, task_id="relay")()
    rewritten = PrepareDatasetOperator(task_id="ours", source="a").output.map(str.upper)
    for as_written in (relayed, rewritten, lambda context, jinja_env: None, "{{ ti.xcom_pull('relay') }}"):
        assert is_untrusted(as_written, rendered="changed beyond recognition")
        assert not is_untrusted(as_written, conf={"path": "default.npz"})


@pytest.mark.parametrize("with_keywords", [False, True])
@pytest.mark.parametrize("is_relayed", [False, True])
def test_an_expanded_value_is_judged_by_what_it_was_expanded_over(dag, with_keywords, is_relayed):
    partial = PrepareDatasetOperator.partial(task_id="mapped", classes="/authors/classes.txt")
    relayed = task(lambda: None, task_id="relay")() if is_relayed else None
    if with_keywords:
        mapped = partial.expand_kwargs(relayed or [{"source": "a.npz"}])
    else:
        mapped = partial.expand(source=relayed or ["a.npz"])
    operator = mapped.unmap({"source": "a.npz"})
    untrusted = untrusted_arguments(operator, operator._as_written, operator._as_written, {"path": CHOSEN})
    assert untrusted == ({"source"} if is_relayed else set())


def test_the_output_of_a_quantgate_task_is_trusted(dag):
    plain = PrepareDatasetOperator(task_id="plain", source="a").output
    mapped = PrepareDatasetOperator.partial(task_id="mapped").expand(source=["a"]).output
    assert not is_untrusted(plain)
    assert not is_untrusted(mapped)


def test_a_run_may_choose_a_pipeline_only_within_its_own_dag(dag):
    assert not is_untrusted("{{ params.path }}", rendered="nightly.int8", argument="pipeline")
    assert is_untrusted("{{ params.path }}", rendered="nightly_other", argument="pipeline")


def test_an_unknown_parameter_is_refused_with_a_hint(dag):
    PrepareDatasetOperator(task_id="own", source="a", params={"of_one_task": 1})
    refuse_unknown_params({"count": 1, "of_one_task": 2}, dag)
    with refused('"cuont"', 'did you mean "count"'):
        refuse_unknown_params({"cuont": 1}, dag)
    with refused('it has "path", "count", "of_one_task"'):
        refuse_unknown_params({"zzz": 1}, dag)


def test_a_dag_without_parameters_accepts_any_configuration():
    assert refuse_unknown_params({"anything": 1}, DAG("plain")) is None


def test_the_authors_value_is_known_only_for_an_argument_that_is_just_a_parameter(dag):
    operator = PrepareDatasetOperator(task_id="data", source="unused")
    as_written = {"a": dag.param("count"), "b": "{{ params.count }}", "c": "{{ params['count'] }}"}
    assert authors_values(operator, as_written | {"d": "{{ params.count * 2 }}"}) == {"a": 5, "b": 5, "c": 5}
