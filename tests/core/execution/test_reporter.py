from unittest import mock

from airflow_plugin.core.execution.reporter import Reporter
from tests.support.running import wait_for


def test_each_pass_over_the_data_has_its_own_rate():
    lines = []
    reporter = Reporter(lines.append)
    for second, done in [(0, 1), (2, 100), (60, 10), (80, 50)]:
        with mock.patch("time.monotonic", return_value=second):
            reporter.progress(done, 100, "samples")
    reporter.tick("record", 80)
    assert lines == ["record: 50 of 100 samples, 2.0 a second, 0:00:25 left"]


def test_a_stage_that_tells_nothing_is_shown_to_be_at_work():
    lines = []
    with Reporter(lines.append, interval_seconds=0.01).at_work("export"):
        wait_for(lambda: lines)
    assert lines[0].startswith("export: still at work after")


def test_a_note_that_two_stages_give_is_shown_once():
    lines = []
    reporter = Reporter(lines.append)
    for note in ("3 images have no box", "2 images are skipped", "3 images have no box"):
        reporter.note(note)
    assert lines == ["3 images have no box", "2 images are skipped"]
