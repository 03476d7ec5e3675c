import inspect
import os
import re
import subprocess
import sys

import pytest

from tests.support.documents import ROOT, all_operators

DAGS = sorted(ROOT.glob("dags/*.py"))


@pytest.mark.slow
def test_each_operator_takes_and_templates_exactly_its_specs_arguments():
    for operator in all_operators().values():
        fields, parameters = operator.SPEC.model_fields, dict(inspect.signature(operator.__init__).parameters)
        del parameters["self"], parameters["kwargs"]
        assert set(parameters) == set(fields) == set(operator.template_fields)
        for name, parameter in parameters.items():
            assert parameter.kind == parameter.KEYWORD_ONLY
            assert parameter.default is (parameter.empty if fields[name].is_required() else None)


@pytest.mark.slow
def test_parsing_the_dags_imports_nothing_heavy_and_touches_no_data(tmp_path):
    script = (
        "import runpy, sys; [runpy.run_path(p) for p in sys.argv[1:]]; print(*{m.split('.')[0] for m in sys.modules})"
    )
    loaded = subprocess.check_output(
        [sys.executable, "-c", script, *DAGS], text=True, env=os.environ | {"QUANTGATE_HOME": str(tmp_path)}
    ).split()
    heavy = {"tensorflow", "keras", "torch", "ai_edge_litert", "matplotlib", "scipy", "PIL"}
    assert "airflow_plugin" in loaded
    assert not heavy & set(loaded)
    assert not list(tmp_path.iterdir())


def test_every_example_dag_serialises_the_same_in_two_processes():
    """Any difference would give the DAG a new version at every parse."""
    script = """
import json, runpy, sys
from airflow.serialization.serialized_objects import DagSerialization
for path in sys.argv[1:]:
    print("DAG", json.dumps(DagSerialization.to_dict(runpy.run_path(path)["dag"]), sort_keys=True))
"""
    command = [sys.executable, "-c", script, *sorted(ROOT.glob("dags/*.py"))]
    first, second = (re.findall("^DAG .*", subprocess.check_output(command, text=True), re.M) for _ in range(2))
    assert len(first) == 5
    assert first == second


def test_a_typed_fraction_is_held_to_the_bounds_of_its_parameter():
    from airflow.sdk import DAG, Param

    from airflow_plugin.operators import QualityGateOperator
    from airflow_plugin.operators.parameters import refuse_beyond_its_bounds
    from tests.support.running import refused

    with DAG("bounded", params={"budget": Param(0.01, type="number", maximum=0.02)}) as dag:
        gate = QualityGateOperator(task_id="gate", evaluation="any", max_slice_drop=dag.param("budget"))
    refuse_beyond_its_bounds(gate, "budget", "2%")
    with refused("budget is 0.5, but the DAG gives it the maximum 0.02"):
        refuse_beyond_its_bounds(gate, "budget", "50%")
