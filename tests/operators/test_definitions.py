import inspect
import os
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
