import signal

import numpy as np
import pytest

from tests.support.running import alive, bare_outputs, descendants, wait_for

pytestmark = pytest.mark.slow


def long_job(quantgate, zoo, rows=6000):
    x = np.random.default_rng(0).normal(size=(rows, 64)).astype("f")
    return ("record", "--model", zoo.heavy(), "--dataset", quantgate.npz(x=x), "--workers", 1), x


def test_a_crash_names_the_signal_and_a_retry_resumes(quantgate, zoo):
    words, x = long_job(quantgate, zoo)
    command = quantgate.start(*words)
    wait_for(lambda: list(quantgate.root.glob("work/*/checkpoints/part-000003.npz")))
    descendants(command.pid, "core.stages")[0].send_signal(signal.SIGSEGV)
    errors = command.communicate(timeout=30)[1]
    assert (command.returncode, quantgate.artifacts()) == (3, [])
    assert "killed by SIGSEGV" in errors
    assert "Fatal Python" in errors
    first = next(quantgate.root.glob("work/*/checkpoints/part-000002.npz"))
    first.write_bytes(first.read_bytes()[:-9])  # As after a power cut.
    result = quantgate.record(
        model=zoo.heavy(), dataset=quantgate.folder / "data.npz", output=quantgate.folder / "out.npz"
    )
    assert result.summary["resumed"] == 256
    np.testing.assert_array_equal(np.load(quantgate.folder / "out.npz")["y"][::37], bare_outputs(zoo.heavy(), x[::37]))
    assert (
        quantgate.record(model=zoo.heavy(), dataset=quantgate.folder / "data.npz", reuse=False).artifact.manifest.digest
        == result.artifact.manifest.digest
    )


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_command_leaves_no_process_and_no_artifact(quantgate, zoo, ending):
    command = quantgate.start(*long_job(quantgate, zoo, 20_000)[0])
    wait_for(lambda: list(quantgate.root.glob("work/*/checkpoints/*.npz")))
    family = descendants(command.pid)
    command.send_signal(ending)
    command.communicate(timeout=30)
    wait_for(lambda: not alive(family), 10)
    assert family
    assert not quantgate.artifacts()
