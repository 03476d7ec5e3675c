from unittest import mock

from airflow_plugin.core.execution.reporter import Reporter


def test_each_pass_over_the_data_has_its_own_rate():
    lines = []
    reporter = Reporter(lines.append)
    for second, done in [(0, 1), (2, 100), (60, 10), (80, 50)]:
        with mock.patch("time.monotonic", return_value=second):
            reporter.progress(done, 100, "samples")
    assert lines == ["50 of 100 samples, 2.0 a second, 0:00:25 left"]


def test_a_note_that_two_stages_give_is_shown_once():
    lines = []
    reporter = Reporter(lines.append)
    for note in ("3 images have no box", "2 images are skipped", "3 images have no box"):
        reporter.note(note)
    assert lines == ["3 images have no box", "2 images are skipped"]
