import pytest

from airflow_plugin.core.stages.gate import page as pages


@pytest.fixture(autouse=True)
def _charts_only_in_the_tests_of_reports(request, monkeypatch):
    """Drawing takes most of a gate's time, and the other tests ask for a thousand verdicts."""
    if request.path.parent.name != "report":
        for name in ("interval_chart", "layer_chart", "task_chart"):
            monkeypatch.setattr(pages, name, lambda *arguments: "")
