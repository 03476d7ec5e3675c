"""Reuse, and what a fault leaves behind."""

import contextlib
import dataclasses
import errno
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from blake3 import blake3

from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.execution import reuse
from airflow_plugin.core.store.cache import Cache
from airflow_plugin.core.store.digests import digest_file
from airflow_plugin.core.store.locations import Location, RemoteLocation
from tests.support.images import shade, tree
from tests.support.running import COMMAND

X = np.arange(4000, dtype="f").reshape(-1, 4)


@pytest.mark.parametrize("place", ["zipfile._ZipWriteFile.write", "os.fsync"])
def test_a_full_disk_is_named_and_leaves_nothing(quantgate, monkeypatch, place):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    source = quantgate.npz(x=X)
    with monkeypatch.context() as patch:
        patch.setattr(place, full)
        status, printed = quantgate.main("dataset", "--source", source)
    assert status == 3
    assert "the disk is full" in printed
    assert not [path for path in quantgate.root.rglob("*") if path.is_file()]
    assert quantgate.main("dataset", "--source", source)[0] == 0


@pytest.mark.slow
def test_a_file_system_that_really_fills_up_is_left_empty_and_usable(quantgate):
    """The store is 2 MB of memory, mounted in a namespace that ends with the command."""
    quantgate.root.mkdir()
    mounted = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c"]
    mount = 'mount -t tmpfs -o size=2m none "$0"'
    if not shutil.which("unshare") or subprocess.run([*mounted, mount, quantgate.root], capture_output=True).returncode:
        pytest.skip("this user cannot mount a file system in a namespace")
    script = f'{mount} && "$@" large.npz; echo $?; find "$0" -type f; "$@" small.npz >/dev/null; echo $?'
    quantgate.npz("large", x=np.ones((1000, 1000), "f")), quantgate.npz("small", x=np.ones((300, 1000), "f"))
    command = [*mounted, script, quantgate.root, *COMMAND, "dataset", "--store", quantgate.root, "--source"]
    done = subprocess.run(command, cwd=quantgate.folder, capture_output=True, text=True)
    assert done.stdout.split() == ["3", "0"]
    assert "the disk is full" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("size", [0, 1 << 20, (64 << 20) + 1, 68 << 20])
def test_a_file_of_any_size_has_the_digest_of_its_bytes(tmp_path, size):
    (tmp_path / "file").write_bytes(content := np.random.default_rng(0).bytes(size))
    assert digest_file(tmp_path / "file") == blake3(content).hexdigest()


def test_a_url_with_a_password_is_refused_without_repeating_it(quantgate):
    status, printed = quantgate.main("dataset", "--source", "memory://user:hunter2@bucket/data.npz")
    assert status == 2
    assert "hunter2" not in printed


def test_the_store_and_the_inputs_can_be_urls_and_a_shard_fetches_only_its_share(quantgate, tmp_path):
    import fsspec

    from airflow_plugin.core.store.inputs import InputFetcher

    bucket = f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").pipe(f"{bucket}/in/data.npz", quantgate.npz(x=X).read_bytes())
    quantgate.store = quantgate.store.elsewhere(
        dataclasses.replace(quantgate.store.settings, store=f"{bucket}/store", home=tmp_path / "home")
    )
    dataset = quantgate.dataset(source=f"{bucket}/in/data.npz")
    shutil.rmtree(tmp_path / "home/cache")  # The shard's task runs on another worker.
    with InputFetcher(quantgate.store) as fetcher:
        assert sorted(path.name for path in fetcher.fetch("dataset", dataset.uri, (1, 4)).path.glob("*.npz")) == [
            "part-000002.npz",
            "part-000003.npz",
        ]
    assert quantgate.dataset(source=quantgate.folder / "data.npz").uri == dataset.uri
    np.testing.assert_array_equal(quantgate.arrays("dataset", source=dataset)["x"], X)
    fsspec.filesystem("memory").pipe(f"{dataset.uri}/part-000000.npz", b"changed")
    assert not quantgate.dataset(source=quantgate.folder / "data.npz").reused


def test_the_cache_evicts_the_oldest_and_never_what_is_in_use(tmp_path):
    held, old, new = (digit * 32 for digit in "012")
    cache = Cache(tmp_path, 250)
    with cache.folder(held) as in_use:
        (in_use / "file").write_bytes(bytes(100))
        for name in (old, new):
            with cache.folder(name) as folder:
                (folder / "file").write_bytes(bytes(100))
    assert sorted(path.name for path in tmp_path.glob("*/")) == [held, new]


@pytest.fixture
def remote(quantgate, tmp_path):
    settings = dataclasses.replace(quantgate.store.settings, store=f"memory://{tmp_path.name}", home=tmp_path / "home")
    quantgate.store = quantgate.store.elsewhere(settings)
    return quantgate


def denial_by(cloud):
    """Return the error as that cloud's own library raises it."""
    if cloud == "azure":
        error = pytest.importorskip("azure.core.exceptions").HttpResponseError("This request is not authorized.")
        error.status_code = 403
        return error
    if cloud == "google":
        with pytest.raises(OSError) as caught:
            pytest.importorskip("gcsfs.retry").validate_response(403, b"No access.", "used/mark")
        return caught.value
    return PermissionError("Access Denied")


@pytest.fixture
def _without_hard_links(monkeypatch):
    def refuse(*_):
        raise OSError(errno.EOPNOTSUPP, "Operation not supported")

    monkeypatch.setattr(os, "link", refuse)


@pytest.mark.usefixtures("_without_hard_links")
def test_without_hard_links_just_one_of_many_writers_is_first(tmp_path):
    def claim(number):
        with contextlib.suppress(FileExistsError):
            Location(str(tmp_path / str(number // 8))).write(str(number).encode(), exclusive=True)
            return number

    with ThreadPoolExecutor(8) as pool:
        winners = [number for number in pool.map(claim, range(160)) if number is not None]
    assert winners == [int((tmp_path / str(entry)).read_text()) for entry in range(20)]


@pytest.mark.usefixtures("_without_hard_links")
def test_without_hard_links_a_dataset_grows_and_a_remote_one_is_fetched(quantgate):
    photos = tree(quantgate.folder / "photos", {f"{level}.png": shade(level) for level in range(3)})
    quantgate.dataset(source=photos)
    assert quantgate.dataset(source=tree(photos, {"README": b"Ours."})).summary["reused_samples"] == 3
    (source := quantgate.store.locate(f"memory://{quantgate.folder.name}/data.npz")).upload(quantgate.npz(x=X))
    assert quantgate.dataset(source=source.uri).summary["count"] == len(X)


@pytest.mark.parametrize("cloud", ["amazon", "google", "azure"])
def test_a_store_that_is_read_only_can_be_read(remote, monkeypatch, cloud):
    def denied(*_, **__):
        raise denial_by(cloud)

    source = remote.npz(x=X)
    dataset = remote.dataset(source=source)
    monkeypatch.setattr(remote.store.root.filesystem, "pipe_file", denied)
    assert remote.store.open_in_this_store(dataset.uri, argument="dataset", kind="dataset").uri == dataset.uri
    assert remote.dataset(source=source).reused


def test_a_worker_removes_its_own_old_checkpoints_of_a_remote_store(remote):
    work = remote.store.settings.home / "work"
    old, recent, users_own = (work / name for name in (f"{'0' * 32}.quantgate", f"{'1' * 32}.quantgate", "2" * 32))
    for folder in (old, recent, users_own):
        (folder / "checkpoints").mkdir(parents=True)
    for path in (old / "checkpoints", old, users_own / "checkpoints", users_own):
        os.utime(path, (0, 0))
    remote.dataset(source=remote.npz(x=X))
    assert sorted(work.iterdir()) == [recent, users_own]


def test_the_cache_evicts_only_its_own_folders(tmp_path):
    for name in ("datasets", "0" * 32):
        (tmp_path / name).mkdir()
        (tmp_path / name / "mine.txt").write_text("mine")
    with Cache(tmp_path, limit_bytes=0).folder("1" * 32) as folder:
        (folder / "copy").write_text("a copy")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0" * 32, "datasets"]


def on_a_new_worker(quantgate, **arguments):
    """Return the result of `dataset` with an empty cache, and how many objects were downloaded for it."""
    shutil.rmtree(quantgate.store.settings.home, ignore_errors=True)
    with mock.patch.object(RemoteLocation, "download", autospec=True, side_effect=RemoteLocation.download) as download:
        return quantgate.dataset(**arguments), download.call_count


def test_a_new_worker_downloads_nothing_to_learn_that_nothing_has_changed(remote):
    (source := remote.store.root / "data.npz").upload(remote.npz(x=X))
    first = remote.dataset(source=source.uri)
    again, downloads = on_a_new_worker(remote, source=source.uri)
    assert (again.uri, again.reused, again.inputs, downloads) == (first.uri, True, first.inputs, 0)
    remote.dataset(source=first)
    assert on_a_new_worker(remote, source=first)[1] == 0
    assert not on_a_new_worker(remote, source=source.uri, reuse=False)[0].reused
    assert on_a_new_worker(remote, source=source.uri, count=5)[0].summary["count"] == 5


@pytest.mark.parametrize("change", ["input", "companion", "result", "pruning", "library"])
def test_a_new_worker_notices_every_change(remote, monkeypatch, change):
    (source := remote.store.root / "data.npz").upload(remote.npz(x=X))
    first = remote.dataset(source=source.uri)
    if change == "input":
        source.upload(remote.npz(x=-X))
    elif change == "companion":
        (remote.store.root / "data.npz.meta").write(b"{}")
    elif change == "result":
        part = first.artifact.location / "part-000000.npz"
        part.write(part.read()[::-1])
    elif change == "pruning":
        remote.prune(older_than_days=0, grace_hours=0)
        assert (remote.store.root / "seen").children() == []
    else:
        monkeypatch.setattr(reuse, "tool_versions", lambda *_: {"numpy": "3"})
    assert not on_a_new_worker(remote, source=source.uri)[0].reused


def test_a_copy_of_a_store_is_judged_by_its_own_objects(remote):
    (source := remote.store.root / "data.npz").upload(remote.npz(x=X))
    first = remote.dataset(source=source.uri)
    original, copy = remote.store.root, remote.store.root / "copy"
    for name in original.files():
        if not name.endswith("part-000000.npz"):
            (copy / name).write((original / name).read())
    remote.store = remote.store.elsewhere(dataclasses.replace(remote.store.settings, store=copy.uri))
    again = on_a_new_worker(remote, source=source.uri)[0]
    assert (again.reused, again.artifact.manifest.digest) == (False, first.artifact.manifest.digest)


def test_a_result_that_was_damaged_on_its_way_up_is_made_again_once_a_stage_has_refused_it(remote):
    (source := remote.store.root / "data.npz").upload(remote.npz(x=X))
    with mock.patch.object(RemoteLocation, "upload", lambda self, path: self.write(path.read_bytes()[::-1])):
        damaged = remote.dataset(source=source.uri)
    with pytest.raises(InputError, match="run the stage that made it again"):
        on_a_new_worker(remote, source=damaged)
    assert not on_a_new_worker(remote, source=source.uri)[0].reused


@pytest.mark.parametrize("told", [{}, {"mtime": 1_700_000_000}, {"etag": None}])
def test_storage_that_has_no_tag_for_each_version_is_read_every_time(remote, monkeypatch, told):
    files = RemoteLocation.files
    monkeypatch.setattr(
        RemoteLocation,
        "files",
        lambda self: {name: {"size": info["size"], **told} for name, info in files(self).items()},
    )
    for values in (X, -X):
        (remote.store.root / "data.npz").upload(remote.npz(x=values))
        np.testing.assert_array_equal(
            remote.arrays("dataset", source=(remote.store.root / "data.npz").uri)["x"], values
        )
