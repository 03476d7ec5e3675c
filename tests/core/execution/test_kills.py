import os
import random
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from airflow_plugin.core.stages.table import SPECS
from airflow_plugin.core.store.locations import Location
from tests.support import onnx_models
from tests.support.images import write_digit_photos
from tests.support.nights import night
from tests.support.running import Quantgate, alive, descendants, wait_for

X = np.arange(4000, dtype="f").reshape(-1, 4)


def whole(quantgate):
    """Every folder among the artifacts has its manifest, and the files that it lists."""
    for path in quantgate.artifacts():
        artifact = quantgate.store.open(str(path))
        artifact.verify(path, artifact.manifest.files, quantgate.store.known_digests)
    return True


@pytest.mark.slow
@pytest.mark.parametrize("step", ["replace", "rename"])
def test_a_kill_during_the_commit_leaves_no_artifact(quantgate, step):
    die = f"import os; from airflow_plugin.cli.main import main; os.{step} = lambda *_: os.kill(os.getpid(), 9); main()"
    words = quantgate.arguments("dataset", "--source", quantgate.npz(x=X))
    assert subprocess.run([sys.executable, "-c", die, *words]).returncode == -9
    assert not quantgate.artifacts()
    wait_for(lambda: not list(quantgate.root.glob("work/*/*")), 10)  # The dead command's guard removes its files.
    assert quantgate.prune(older_than_days=9, grace_hours=0).summary["abandoned"] == 1
    assert not list(quantgate.root.glob("work/*"))


@pytest.mark.slow
@pytest.mark.parametrize("command", ["check", "promote"])
def test_a_killed_command_leaves_no_file_in_the_store_or_the_temporary_folder(quantgate, digits, command):
    (temporary := quantgate.folder / "tmp").mkdir()
    words = ["--model", digits.float, "--candidate", digits.int8, "--dataset", digits.data]
    if command == "promote":
        model, verdict = night(quantgate, digits, digits.int8, 1)
        words = ["--model", model, "--verdict", verdict]
    die_at_a_commit = (
        "import os; from airflow_plugin.cli.main import main; rename = os.rename; "
        "os.rename = lambda old, new: os.kill(os.getpid(), 9) if 'store' in str(new) else rename(old, new); main()"
    )
    killed = [sys.executable, "-c", die_at_a_commit, *quantgate.arguments(command, *words)]
    assert subprocess.run(killed, env=os.environ | {"TMPDIR": str(temporary)}).returncode == -9
    unfinished = ("tmp/*", "store/work/*/*", "store/promoted/*/.*")
    wait_for(lambda: not [path for pattern in unfinished for path in quantgate.folder.glob(pattern)], 10)
    quantgate.dataset(source=quantgate.npz(x=X))
    assert not list(quantgate.root.glob("work/*"))


def test_a_temporary_folder_that_outlived_its_whole_family_is_removed_and_one_in_use_is_not(quantgate):
    from airflow_plugin.core.base.temporary import temporary_folder

    with temporary_folder() as in_use:
        (abandoned := in_use.with_name("quantgate-tmp-0123456789ab")).mkdir()
        for folder in (abandoned, in_use):
            (folder / "model.tflite").touch()
        assert quantgate.prune(older_than_days=9).summary["uris"] == [str(abandoned)]
        assert (abandoned.exists(), in_use.exists()) == (False, True)


def test_a_folder_can_be_measured_while_another_process_removes_it(tmp_path, monkeypatch):
    (vanishing := tmp_path / "attempt").mkdir()
    (tmp_path / "kept").write_bytes(b"123")
    scandir = os.scandir

    def scan_too_late(path):
        if str(path) == str(vanishing):
            vanishing.rmdir()
        return scandir(path)

    monkeypatch.setattr(os, "scandir", scan_too_late)
    assert Location(str(tmp_path)).size() == 3


def stages(quantgate, digits):
    evaluation = quantgate.evaluate(reference=digits.reference, candidate=digits.candidate, dataset=digits.data)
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


def longer_commands(quantgate, digits):
    """Images, ONNX, a repair and a whole check. A name is the command's, then a space and what sets it apart."""
    write_digit_photos(digits, quantgate.folder)
    model, images = (
        onnx_models.convolutions(quantgate.folder / "model.onnx"),
        quantgate.npz("images", image=onnx_models.images(300)),
    )
    return {
        "dataset of images": ["--source", quantgate.folder / "photos/val", "--image-size", 96],
        "quantize to ONNX": ["--model", model, "--calibration", images],
        "record of ONNX": ["--model", model, "--dataset", images],
        "repair": ["--model", model, "--calibration", images, "--dataset", images, "--min-sqnr-db", 10],
        "check": ["--model", digits.float, "--candidate", digits.int8, "--dataset", digits.data],
    }


def kill_once(quantgate, stage, words, target, delay):
    """The command's status and errors, once nothing of it is left running."""
    command = quantgate.start(stage.split()[0], *words, "--no-reuse")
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


PAUSE_BEFORE_THE_LAST_FILE = """
import os, pathlib, sys, time

def pause(event, arguments):
    if event == "open" and "w" in str(arguments[1]) and str(arguments[0]).endswith(os.environ["LAST_FILE"]):
        pathlib.Path(os.environ["PAUSED"]).touch()
        time.sleep(600)

sys.addaudithook(pause)
"""


@pytest.mark.slow
@pytest.mark.parametrize("target", ["task", "child"])
def test_sigkill_after_a_stage_has_done_its_work_leaves_no_artifact_and_no_process(quantgate, digits, target):
    """Each stage writes its document last. A hook holds it just there, with all its other files written."""
    (quantgate.folder / "sitecustomize.py").write_text(PAUSE_BEFORE_THE_LAST_FILE)
    for stage, words in stages(quantgate, digits).items():
        before, paused = quantgate.artifacts(), quantgate.folder / f"{stage}.paused"
        hook = {"PYTHONPATH": str(quantgate.folder), "LAST_FILE": f"/{SPECS[stage].KIND}.json", "PAUSED": str(paused)}
        command = quantgate.start(stage, *words, "--no-reuse", env=os.environ | hook)
        wait_for(lambda command=command, paused=paused: paused.exists() or command.poll() is not None)
        assert paused.exists(), command.communicate()
        family = descendants(command.pid)
        for process in [command] if target == "task" else descendants(command.pid, "core.stages"):
            process.send_signal(signal.SIGKILL)
        errors = command.communicate(timeout=60)[1]
        wait_for(lambda family=family: not alive(family), 15)
        assert command.returncode == (-9 if target == "task" else 3)
        assert target == "task" or "killed by SIGKILL" in errors
        assert quantgate.artifacts() == before


@pytest.mark.slow
@pytest.mark.timeout(3000)
def test_random_kills_lose_and_corrupt_nothing(quantgate, digits, tmp_path_factory):
    """QUANTGATE_TEST_KILLS sets how many kills must land."""
    chosen, clean, seconds = random.Random(0), Quantgate(tmp_path_factory.mktemp("clean")), {}
    all_stages = stages(quantgate, digits) | longer_commands(quantgate, digits)
    for stage, words in all_stages.items():
        start = time.monotonic()
        done = clean.command(stage.split()[0], *words)
        assert done.returncode == 0, done.stderr
        seconds[stage] = time.monotonic() - start
    manifests = [clean.store.open(str(path)).manifest for path in clean.artifacts()]
    digest_by_key = {manifest.key: manifest.digest for manifest in manifests}
    kills = 0
    while kills < int(os.environ.get("QUANTGATE_TEST_KILLS", 6)):
        stage, before = chosen.choice(list(all_stages)), quantgate.artifacts()
        status, errors = kill_once(
            quantgate,
            stage,
            all_stages[stage],
            chosen.choice(["task", "child"]),
            chosen.uniform(0.2, 0.9) * seconds[stage],
        )
        assert status in (0, -9) or "killed by SIGKILL" in errors
        assert set(before) <= set(quantgate.artifacts())
        assert whole(quantgate)
        kills += status != 0
    for path in quantgate.artifacts():
        manifest = quantgate.store.open(str(path)).manifest
        assert manifest.command in ("load-test", "speed", "gate") or manifest.digest == digest_by_key[manifest.key]
    assert all(quantgate.command(stage.split()[0], *words).returncode == 0 for stage, words in all_stages.items())
