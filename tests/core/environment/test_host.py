import pytest

from airflow_plugin.core.environment.host import cgroup_quota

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
