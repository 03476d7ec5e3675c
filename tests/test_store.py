"""Reuse, and what a fault leaves behind."""

import errno
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from blake3 import blake3

from airflow_plugin.core.artifacts.cache import Cache
from airflow_plugin.core.artifacts.digests import digest_file
from airflow_plugin.core.data.parts import PartWriter
from airflow_plugin.core.wording.errors import InputError, QuantgateError
from tests.support.running import COMMAND, Quantgate, alive, descendants, refused, wait_for

X = np.arange(4000, dtype="f").reshape(-1, 4)


def whole(qg):
    """Every folder among the artifacts has its manifest, and the files that it lists."""
    for path in qg.artifacts():
        artifact = qg.store.open(str(path))
        artifact.verify(path, artifact.manifest.files)
    return True


def test_reuse_follows_the_bytes_and_the_settings_not_the_path_or_the_time(qg):
    first = qg.dataset(source=qg.npz(x=X))
    moved = shutil.copy(qg.folder / "data.npz", qg.folder / "moved.npz")
    again = qg.dataset(source=moved, workers=7)
    assert (first.reused, again.reused, again.uri) == (False, True, first.uri)
    assert not qg.dataset(source=moved, divide_by=2).reused
    times = os.stat(moved)
    qg.npz("moved", x=X + 1)
    os.utime(moved, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert not qg.dataset(source=moved).reused


def test_another_library_version_is_another_key(qg, monkeypatch):
    qg.dataset(source=qg.npz(x=X))
    monkeypatch.setattr("importlib.metadata.version", lambda name: "99")
    assert not qg.dataset(source=qg.npz(x=X)).reused


def test_the_command_prints_one_object_and_honours_the_store_variable(qg):
    environment = os.environ | {"QUANTGATE_STORE": str(qg.folder / "by variable")}
    printed = json.loads(
        subprocess.check_output([*COMMAND, "dataset", "--source", qg.npz(x=X), "--json"], env=environment)
    )
    assert list(printed) == ["uri", "reused", "summary"] and "by variable" in printed["uri"]


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-1] + b"?")])
@pytest.mark.parametrize("name", ["part-000001.npz", "manifest.json"])
def test_a_changed_or_deleted_file_is_noticed_and_rebuilt(qg, damage, name):
    first = qg.dataset(source=qg.npz(x=X))
    damage(Path(first.uri, name))
    with refused(first.uri):
        qg.sample(dataset=first, count=1)
    rebuilt = qg.dataset(source=qg.npz(x=X))
    assert not rebuilt.reused and rebuilt.artifact.manifest.digest == first.artifact.manifest.digest
    assert qg.dataset(source=qg.npz(x=X)).uri == rebuilt.uri


def test_a_manifest_from_a_newer_release_is_refused_and_kept(qg):
    manifest = Path(qg.dataset(source=qg.npz(x=X)).uri, "manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 2}))
    for attempt in (lambda: qg.dataset(source=qg.npz(x=X)), lambda: qg.prune(older_than_days=0, grace_hours=0)):
        with refused("format version 2", "upgrade"):
            attempt()
    assert manifest.exists()


def test_an_input_that_changes_while_it_is_read_gives_no_result_and_may_be_retried(qg, monkeypatch):
    write = PartWriter.write
    monkeypatch.setattr(PartWriter, "write", lambda *arguments: (write(*arguments), qg.npz(x=X + 1)))
    with pytest.raises(QuantgateError, match="changed while it was being read") as caught:
        qg.dataset(source=qg.npz(x=X))
    assert not isinstance(caught.value, InputError) and not qg.artifacts()


@pytest.mark.parametrize("place", ["zipfile._ZipWriteFile.write", "os.fsync"])
def test_a_full_disk_is_named_and_leaves_nothing(qg, monkeypatch, place):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    source = qg.npz(x=X)
    with monkeypatch.context() as patch:
        patch.setattr(place, full)
        status, printed = qg.main("dataset", "--source", source)
    assert status == 3 and "the disk is full" in printed
    assert not [path for path in qg.root.rglob("*") if path.is_file()]
    assert qg.main("dataset", "--source", source)[0] == 0


@pytest.mark.slow
def test_a_file_system_that_really_fills_up(qg):
    """The store is 2 MB of memory, mounted in a namespace that ends with the command."""
    qg.root.mkdir()
    mounted = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c"]
    mount = 'mount -t tmpfs -o size=2m none "$0"'
    if not shutil.which("unshare") or subprocess.run([*mounted, mount, qg.root], capture_output=True).returncode:
        pytest.skip("this user cannot mount a file system in a namespace")
    script = f'{mount} && "$@" large.npz; echo $?; find "$0" -type f; "$@" small.npz >/dev/null; echo $?'
    qg.npz("large", x=np.ones((1000, 1000), "f")), qg.npz("small", x=np.ones((300, 1000), "f"))
    command = [*mounted, script, qg.root, *COMMAND, "dataset", "--store", qg.root, "--source"]
    done = subprocess.run(command, cwd=qg.folder, capture_output=True, text=True)
    assert done.stdout.split() == ["3", "0"] and "the disk is full" in done.stderr and "Traceback" not in done.stderr


def test_an_output_never_replaces_an_input_or_is_left_half_written(qg):
    with refused("same file"):
        qg.dataset(source=qg.npz(x=X), divide_by=2, output=qg.folder / "data.npz")
    with refused(".npz or"):
        qg.dataset(source=qg.npz(x=X), output=qg.folder / "data.csv")


@pytest.mark.parametrize("size", [0, 1 << 20, (64 << 20) + 1, 68 << 20])
def test_a_file_of_any_size_has_the_digest_of_its_bytes(tmp_path, size):
    (tmp_path / "file").write_bytes(content := np.random.default_rng(0).bytes(size))
    assert digest_file(tmp_path / "file") == blake3(content).hexdigest()


def test_a_url_with_a_password_is_refused_without_repeating_it(qg):
    status, printed = qg.main("dataset", "--source", "memory://user:hunter2@bucket/data.npz")
    assert status == 2 and "hunter2" not in printed


def test_paths_from_a_run_must_stay_under_the_roots(qg):
    (root := qg.folder / "data").mkdir()
    secret, _ = qg.npz("secret", x=X), qg.npz("data/fine", x=X)
    (root / "link.npz").symlink_to(secret)
    (root / "folder").mkdir()
    (root / "folder" / "inner.npz").symlink_to(secret)
    (qg.folder / "data2").mkdir()
    outside = [
        secret,
        root / ".." / "secret.npz",
        root / "link.npz",
        root / "folder",
        root / "l*.npz",
        qg.npz("data2/x", x=X),
    ]
    for path in (*outside, f"file://{secret}", "memory://elsewhere/x.npz", qg.folder / "absent.npz"):
        with refused("configured roots"):
            qg.dataset(source=path, untrusted=["source"])
    assert qg.dataset(source=root / "fine.npz", untrusted=["source"]).summary["count"] == 1000
    with refused("DAG's author"):
        qg.evaluate(reference=secret, candidate=secret, metric="os:system", untrusted=["metric"])


def test_the_store_and_the_inputs_can_be_urls_and_a_shard_fetches_only_its_share(qg, tmp_path):
    import dataclasses

    import fsspec

    from airflow_plugin.core.artifacts.inputs import InputFetcher

    bucket = f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").pipe(f"{bucket}/in/data.npz", qg.npz(x=X).read_bytes())
    qg.store = qg.store.elsewhere(
        dataclasses.replace(qg.store.settings, store=f"{bucket}/store", home=tmp_path / "home")
    )
    dataset = qg.dataset(source=f"{bucket}/in/data.npz")
    with InputFetcher(qg.store) as fetcher:
        assert sorted(path.name for path in fetcher.fetch("dataset", dataset.uri, (1, 4)).path.glob("*.npz")) == [
            "part-000002.npz",
            "part-000003.npz",
        ]
    assert qg.dataset(source=qg.folder / "data.npz").uri == dataset.uri
    np.testing.assert_array_equal(qg.arrays("dataset", source=dataset)["x"], X)
    fsspec.filesystem("memory").pipe(f"{dataset.uri}/part-000000.npz", b"changed")
    assert not qg.dataset(source=qg.folder / "data.npz").reused


def test_the_cache_evicts_the_oldest_and_never_what_is_in_use(tmp_path):
    cache = Cache(tmp_path, 250)
    with cache.folder("held") as held:
        (held / "file").write_bytes(bytes(100))
        for name in ("old", "new"):
            with cache.folder(name) as folder:
                (folder / "file").write_bytes(bytes(100))
    assert sorted(path.name for path in tmp_path.glob("*/")) == ["held", "new"]


@pytest.mark.slow
def test_eight_runs_that_race_for_one_key_share_one_result(qg):
    source = qg.npz(x=np.zeros((200_000, 16), "f"))
    commands = [qg.start("dataset", "--source", source, "--json") for _ in range(8)]
    results = [json.loads(command.communicate()[0]) for command in commands]
    assert [result["reused"] for result in results].count(False) == 1
    assert {result["uri"] for result in results} == set(map(str, qg.artifacts()))


@pytest.mark.slow
@pytest.mark.parametrize("step", ["replace", "rename"])
def test_a_kill_during_the_commit_leaves_no_artifact(qg, step):
    die = f"import os; from airflow_plugin.cli.main import main; os.{step} = lambda *_: os.kill(os.getpid(), 9); main()"
    words = qg.arguments("dataset", "--source", qg.npz(x=X))
    assert subprocess.run([sys.executable, "-c", die, *words]).returncode == -9 and not qg.artifacts()
    assert qg.prune(older_than_days=9, grace_hours=0).summary["abandoned"] == 1 and not list(qg.root.glob("work/*"))


def stages(qg, digits):
    evaluation = qg.evaluate(reference=digits.reference, candidate=digits.candidate, dataset=digits.data)
    return {
        "dataset": ["--source", digits.data, "--image-size", 48],
        "sample": ["--dataset", digits.pool, "--count", 100],
        "export": ["--model", digits.int8, "--format", "tflite"],
        "quantize": ["--model", digits.int8],
        "record": ["--model", digits.int8, "--dataset", digits.data],
        "evaluate": ["--reference", digits.reference, "--candidate", digits.candidate, "--dataset", digits.data],
        "load-test": ["--model", digits.int8, "--requests", 100],
        "gate": ["--evaluation", evaluation],
    }


def kill_once(qg, stage, words, target, delay):
    """The command's status and errors, once nothing of it is left running."""
    command = qg.start(stage, *words, "--no-reuse")
    wait_for(lambda: descendants(command.pid, "core.stages") or command.poll() is not None, step=0.01)
    family, deadline = set(descendants(command.pid)), time.monotonic() + delay
    while time.monotonic() < deadline and command.poll() is None:
        family |= set(descendants(command.pid))
        time.sleep(0.01)
    for process in [command] if target == "task" else alive(descendants(command.pid, "core.stages")):
        process.send_signal(signal.SIGKILL)
    errors = command.communicate(timeout=60)[1]
    wait_for(lambda: not alive(family), 15)
    return command.returncode, errors


@pytest.mark.slow
@pytest.mark.parametrize("target", ["task", "child"])
def test_sigkill_in_each_stage(qg, digits, target):
    for stage, words in stages(qg, digits).items():
        before = qg.artifacts()
        status, errors = kill_once(qg, stage, words, target, 0.1)
        assert status == -9 if target == "task" else status == 3 and "killed by SIGKILL" in errors
        assert qg.artifacts() == before


@pytest.mark.slow
@pytest.mark.timeout(3000)
def test_random_kills_lose_and_corrupt_nothing(qg, digits, tmp_path_factory):
    """QUANTGATE_TEST_KILLS sets how many kills must land."""
    chosen, all_stages, clean = random.Random(0), stages(qg, digits), Quantgate(tmp_path_factory.mktemp("clean"))
    seconds, expected = {}, {}
    for stage, words in all_stages.items():
        start = time.monotonic()
        uri = json.loads(clean.command(stage, *words, "--json").stdout)["uri"]
        seconds[stage], expected[stage] = time.monotonic() - start, clean.store.open(uri).manifest.digest
    kills = 0
    while kills < int(os.environ.get("QUANTGATE_TEST_KILLS", 12)):
        stage, before = chosen.choice(list(all_stages)), qg.artifacts()
        status, errors = kill_once(
            qg, stage, all_stages[stage], chosen.choice(["task", "child"]), chosen.uniform(0.2, 0.9) * seconds[stage]
        )
        assert status in (0, -9) or "killed by SIGKILL" in errors
        assert set(before) <= set(qg.artifacts()) and whole(qg)
        kills += status != 0
    for path in qg.artifacts():
        manifest = qg.store.open(str(path)).manifest
        assert manifest.command in ("load-test", "gate") or manifest.digest == expected[manifest.command]
    assert all(qg.command(stage, *words).returncode == 0 for stage, words in all_stages.items())
