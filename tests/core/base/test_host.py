import pytest

from airflow_plugin.core.base.host import cgroup_quota
from airflow_plugin.core.base.processes import child_environment

pytestmark = pytest.mark.slow


def test_the_tightest_cgroup_quota_counts(tmp_path):
    (tmp_path / "a" / "b").mkdir(parents=True)
    for path, text in {
        "cpu.max": "max 100000",
        "a/cpu.max": "150000 100000",
        "a/b/cpu.max": "400000 100000",
        "own": "0::/a/b",
    }.items():
        (tmp_path / path).write_text(text)
    assert cgroup_quota(tmp_path, tmp_path / "own") == 1.5


def test_children_do_not_inherit_airflows_secrets(monkeypatch):
    for name in (
        "AIRFLOW__CORE__FERNET_KEY",
        "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN",
        "AIRFLOW_CONN_S3",
        "AIRFLOW_VAR_X",
    ):
        monkeypatch.setenv(name, "top secret")
    monkeypatch.setenv("MY_EXPORTER_SETTING", "kept")
    assert "top secret" not in child_environment().values()
    assert child_environment()["MY_EXPORTER_SETTING"] == "kept"
