import signal
import socket
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests.support.running import alive, bare_outputs, descendants, refused, wait_for
from tests.support.servers import X, answer, serving, stop

pytestmark = pytest.mark.slow


def family(endpoint):
    supervisor = psutil.Process(endpoint["pid"]).parent()
    return [supervisor, *supervisor.children(recursive=True)]


def test_a_port_is_never_shared_with_an_older_server(quantgate, zoo):
    with serving(quantgate, "--model", zoo.dense(), "--port", 0) as older:
        listening = [c.laddr.ip for c in psutil.Process(older["pid"]).net_connections() if c.status == "LISTEN"]
        assert listening
        assert all(address.endswith("127.0.0.1") for address in listening)
        done = quantgate.command(
            "serve", "--model", zoo.dense(bias=1.0), "--port", older["target"].split(":")[1], timeout=60
        )
        assert done.returncode == 2
        assert "in use" in done.stderr
        for _ in range(5):
            np.testing.assert_array_equal(answer(older, X[:1]), bare_outputs(zoo.dense(), X[:1]))
    assert not Path(older["folder"]).exists()
    assert not psutil.pid_exists(older["pid"])


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_load_test_leaves_no_server_and_no_client(quantgate, zoo, ending):
    command = quantgate.start("load-test", "--model", zoo.dense(), "--duration", 60)
    wait_for(lambda: descendants(command.pid, "load_test.client_process"))
    processes, folder = descendants(command.pid), Path(descendants(command.pid, "serving.supervisor")[0].cmdline()[-1])
    command.send_signal(ending)
    command.communicate(timeout=30)
    wait_for(lambda: not alive(processes) and not folder.exists(), 10)
    assert not quantgate.artifacts()


def test_a_lease_lasts_while_it_is_used_and_then_ends_the_server(quantgate, zoo):
    endpoint = quantgate.serve(model=zoo.dense(), lease_seconds=2).summary
    processes = family(endpoint)
    assert quantgate.load_test(endpoint=endpoint, duration_seconds=3).summary["failed"] == 0
    wait_for(lambda: not alive(processes) and not Path(endpoint["folder"]).exists(), 10)
    with refused("lease ran out"):
        quantgate.load_test(endpoint=endpoint)
    assert stop(quantgate, endpoint) is False


def test_an_endpoint_from_another_host_is_refused_and_stopping_ends_the_server(quantgate, zoo):
    endpoint = quantgate.serve(model=zoo.dense(), lease_seconds=30).summary
    processes = family(endpoint)
    with refused('host "elsewhere"', "LoadTestOperator(model=...)"):
        quantgate.load_test(endpoint=endpoint | {"host": "elsewhere"})
    assert stop(quantgate, endpoint)
    assert not alive(processes[1:])


def test_a_server_can_bind_to_the_ipv6_loopback(quantgate, zoo):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6")
    with serving(quantgate, "--model", zoo.dense(), "--port", 0, "--bind", "::1") as endpoint:
        assert endpoint["target"].startswith("[::1]:")
        np.testing.assert_array_equal(answer(endpoint, X[:1]), bare_outputs(zoo.dense(), X[:1]))
