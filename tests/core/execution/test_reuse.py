import importlib.metadata
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from airflow_plugin.core.base.errors import InputError, QuantgateError
from airflow_plugin.core.data.parts import PartWriter
from tests.support.running import refused

X = np.arange(4000, dtype="f").reshape(-1, 4)


def test_reuse_follows_the_bytes_and_the_settings_not_the_path_or_the_time(quantgate):
    first = quantgate.dataset(source=quantgate.npz(x=X))
    moved = shutil.copy(quantgate.folder / "data.npz", quantgate.folder / "moved.npz")
    again = quantgate.dataset(source=moved, workers=7)
    assert (first.reused, again.reused, again.uri) == (False, True, first.uri)
    assert not quantgate.dataset(source=moved, divide_by=2).reused
    times = os.stat(moved)
    quantgate.npz("moved", x=X + 1)
    os.utime(moved, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert not quantgate.dataset(source=moved).reused


def test_another_library_version_is_another_key(quantgate, monkeypatch):
    quantgate.dataset(source=quantgate.npz(x=X))
    monkeypatch.setattr("importlib.metadata.version", lambda name: "99")
    assert not quantgate.dataset(source=quantgate.npz(x=X)).reused


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-1] + b"?")])
@pytest.mark.parametrize("name", ["part-000001.npz", "manifest.json"])
def test_a_changed_or_deleted_file_is_noticed_and_rebuilt(quantgate, damage, name):
    first = quantgate.dataset(source=quantgate.npz(x=X))
    damage(Path(first.uri, name))
    with refused(first.uri):
        quantgate.sample(dataset=first, count=1)
    rebuilt = quantgate.dataset(source=quantgate.npz(x=X))
    assert not rebuilt.reused
    assert rebuilt.artifact.manifest.digest == first.artifact.manifest.digest
    assert quantgate.dataset(source=quantgate.npz(x=X)).uri == rebuilt.uri


def test_a_manifest_from_a_newer_release_is_refused_and_kept(quantgate):
    manifest = Path(quantgate.dataset(source=quantgate.npz(x=X)).uri, "manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 2}))
    for attempt in (
        lambda: quantgate.dataset(source=quantgate.npz(x=X)),
        lambda: quantgate.prune(older_than_days=0, grace_hours=0),
    ):
        with refused("format version 2", "upgrade"):
            attempt()
    assert manifest.exists()


def test_an_input_that_changes_while_it_is_read_gives_no_result_and_may_be_retried(quantgate, monkeypatch):
    write = PartWriter.write
    monkeypatch.setattr(PartWriter, "write", lambda *arguments: (write(*arguments), quantgate.npz(x=X + 1)))
    with pytest.raises(QuantgateError, match="changed while it was being read") as caught:
        quantgate.dataset(source=quantgate.npz(x=X))
    assert not isinstance(caught.value, InputError)
    assert not quantgate.artifacts()


@pytest.mark.slow
def test_eight_runs_that_race_for_one_key_share_one_result(quantgate):
    source = quantgate.npz(x=np.zeros((200_000, 16), "f"))
    commands = [quantgate.start("dataset", "--source", source, "--json") for _ in range(8)]
    results = [json.loads(command.communicate()[0]) for command in commands]
    assert [result["reused"] for result in results].count(False) == 1
    assert {result["uri"] for result in results} == set(map(str, quantgate.artifacts()))


@pytest.mark.slow
def test_an_image_librarys_version_is_in_the_key_of_a_quantisation(quantgate, zoo, monkeypatch):
    arguments, version = {"model": zoo.dense(), "calibration": quantgate.npz(x=X)}, importlib.metadata.version
    first = quantgate.quantize(**arguments)
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "99" if name == "pillow" else version(name))
    assert quantgate.quantize(**arguments).uri != first.uri
