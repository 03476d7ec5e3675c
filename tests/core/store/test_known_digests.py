import os
import time
from unittest import mock

import pytest
from blake3 import blake3

from airflow_plugin.core.store import digests, onnx_files
from airflow_plugin.core.store import digests as known_digests
from airflow_plugin.core.store.digests import KnownDigests
from airflow_plugin.core.store.inputs import InputFetcher
from tests.support.onnx_models import convolutions


@pytest.fixture
def digest(tmp_path, monkeypatch):
    """A function that gives the digest of a file, as many seconds from now, and whether the file was read for it."""
    monkeypatch.setattr(known_digests, "_devices_with_inexact_times", set)

    def digest_later(seconds, name="file", in_artifact=False):
        with (
            mock.patch.object(time, "time", return_value=time.time() + seconds),
            mock.patch.object(digests, "digest_file", side_effect=digests.digest_file) as read,
        ):
            return KnownDigests(tmp_path / "digests.sqlite").digest(tmp_path, [name], in_artifact)[0], read.called

    (tmp_path / "file").write_bytes(b"old")
    return digest_later


def test_a_settled_file_is_read_once_a_week_and_a_fresh_one_each_time(digest):
    was_read = [digest(seconds)[1] for seconds in (0, 30, 100, 200, 8 * 86400)]
    assert was_read == [True, True, True, False, True]
    assert digest(8 * 86400) == (blake3(b"old").hexdigest(), False)


def test_a_file_that_is_rewritten_with_its_size_and_time_kept_is_read_again(digest, tmp_path):
    digest(100)
    before = os.stat(tmp_path / "file")
    time.sleep(0.02)  # The clock that stamps files ticks every few milliseconds.
    (tmp_path / "file").write_bytes(b"new")
    os.utime(tmp_path / "file", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert digest(100) == (blake3(b"new").hexdigest(), True)


def test_a_part_stays_known_when_another_dataset_links_to_it(digest, tmp_path):
    (tmp_path / "part-000000.npz").write_bytes(b"part")
    digest(5, "part-000000.npz", in_artifact=True)
    time.sleep(0.02)
    os.link(tmp_path / "part-000000.npz", tmp_path / "part-000001.npz")
    assert digest(5, "part-000001.npz", in_artifact=True) == (blake3(b"part").hexdigest(), False)


def test_nothing_is_remembered_of_a_file_system_whose_times_are_inexact(digest, tmp_path, monkeypatch):
    monkeypatch.setattr(known_digests, "_devices_with_inexact_times", lambda: {tmp_path.stat().st_dev})
    assert [digest(100)[1], digest(100)[1]] == [True, True]


def test_a_damaged_database_costs_only_time(digest, tmp_path):
    (tmp_path / "digests.sqlite").write_bytes(b"not a database" * 100)
    assert digest(100) == (blake3(b"old").hexdigest(), True)


def test_a_settled_onnx_is_not_searched_for_its_data_files_again(quantgate, tmp_path, monkeypatch):
    monkeypatch.setattr(known_digests, "_devices_with_inexact_times", set)
    model = convolutions(tmp_path / "model.onnx", save_as_external_data=True, location="weights", size_threshold=0)

    def digest_and_searches():
        with (
            mock.patch.object(time, "time", return_value=time.time() + 100),
            mock.patch.object(onnx_files, "_LOCATION", wraps=onnx_files._LOCATION) as pattern,
            InputFetcher(quantgate.store) as fetcher,
        ):
            digest = fetcher.fetch("model", str(model)).origin.digest
            fetcher.check_unchanged()
            return digest, pattern.finditer.call_count

    first, searches = digest_and_searches()
    assert (searches, digest_and_searches()) == (1, (first, 0))
    (tmp_path / "weights").write_bytes(b"other weights")
    assert digest_and_searches()[0] != first
