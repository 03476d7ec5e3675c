from airflow_plugin.core.base.user_code import load_function
from tests.support.running import refused


def test_an_error_within_a_library_is_placed_at_the_users_own_line(tmp_path, monkeypatch):
    (tmp_path / "own_stacking.py").write_text("import numpy\n\ndef stack(rows):\n    return numpy.stack(rows)\n")
    monkeypatch.syspath_prepend(tmp_path)
    with refused("raised ValueError at", "own_stacking.py:4"):
        load_function("own_stacking:stack")([[1], [1, 2]])
