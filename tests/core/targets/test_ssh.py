import ast
import fcntl
import getpass
import json
import os
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from airflow_plugin.core.base.errors import InputError, QuantgateError
from airflow_plugin.core.documents.endpoint import Credentials, SshLogin
from airflow_plugin.core.targets import ssh, worker
from tests.support.devices import Cable, bare_python, new_key, stand_in_delegate
from tests.support.documents import ROOT
from tests.support.running import alive, bare_outputs, refused, wait_for
from tests.support.zoo import spec, tflite_of

pytestmark = pytest.mark.slow
X = np.random.default_rng(0).normal(size=(50, 4)).astype("f")


def assert_nothing_is_left(device):
    wait_for(lambda: not alive(device.processes()), 10)
    assert not list(device.own_files.iterdir())


def summary_of(printed):
    return json.loads(printed[printed.index("{") :])["summary"]


def test_a_bare_device_gives_litert_s_outputs_with_its_identity_and_times(quantgate, zoo, device):
    values = {"model": zoo.dense(), "dataset": quantgate.npz(x=X), "target": device.url}
    np.testing.assert_array_equal(quantgate.arrays("record", **values)["y"], bare_outputs(zoo.dense(), X))
    recording = quantgate.record(**values)
    identity, timing = (recording.summary["target"][name] for name in ("identity", "timing"))
    assert recording.reused
    assert (identity["kernel"], identity["numpy"]) == (os.uname().release, np.__version__)
    assert timing["calls"] == 50
    assert 0 < timing["p50_ms"] <= timing["p90_ms"] <= timing["p99_ms"]
    assert 10e6 < timing["peak_memory_bytes"] < 200e6
    assert_nothing_is_left(device)


def _onnx_model(folder):
    import onnx

    weights, model = np.random.default_rng(1).normal(size=(4, 300)).astype("f"), folder / "model.onnx"
    graph = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> g (float[N, 4] x) => (float[N, 300] y) { y = MatMul(x, w) }'
    )
    graph.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(graph, model, save_as_external_data=True, location="weights")
    return model


def test_an_onnx_with_a_data_file_runs_there_and_an_idle_provider_is_refused(quantgate, device):
    model = _onnx_model(quantgate.folder)
    values = {"model": model, "dataset": quantgate.npz(x=X), "target": device.url}
    expected = [onnxruntime.InferenceSession(model).run(None, {"x": row[None]})[0][0] for row in X]
    np.testing.assert_array_equal(quantgate.arrays("record", **values)["y"], expected)
    with refused(f"on {device.url}", "takes none of the model's operators"):
        quantgate.record(**values, provider="Azure")
    assert_nothing_is_left(device)


def test_onnx_runtime_keeps_no_telemetry_on_the_host_either(quantgate):
    model, home = _onnx_model(quantgate.folder), quantgate.folder / "home"
    home.mkdir()
    environment = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name} | {"HOME": str(home)}
    assert (
        quantgate.command("record", "--model", model, "--dataset", quantgate.npz(x=X), env=environment).returncode == 0
    )
    assert not list(home.iterdir())


def test_a_check_holds_the_devices_own_figures_and_names_its_new_runtime(quantgate, digits, device):
    programs = bare_python(quantgate.folder / "own", ["numpy", "ai_edge_litert"])
    check = ["check", "--model", digits.float, "--candidate", digits.int8, "--dataset", digits.data, "--json"]
    check += ["--target", f"{device.url}{programs}/python", "--pipeline", "p"]
    first = summary_of(quantgate.main(*check, "--max-p99-ms", 1000)[1])
    assert (first["verdict"], first["on_host"]["different_samples"]) == ("pass", 0)
    assert first["figures"]["p99_ms"] == first["target"]["timing"]["p99_ms"]
    assert first["speed"]["latency_ratio"] > 0

    installed = next(programs.parent.glob("lib/*/site-packages/ai_edge_litert-*"))
    installed.unlink(), installed.mkdir()
    (installed / "METADATA").write_text("Name: ai_edge_litert\nVersion: 99.0\n")
    before = len(quantgate.artifacts("recording"))
    second = summary_of(quantgate.main(*check, "--max-p99-ms", 1e-6, "--max-memory-bytes", 1000)[1])
    assert {c["name"] for c in second["checks"] if c["status"] == "fail"} == {"max_p99_ms", "max_memory_bytes"}
    (change,) = [change["detail"] for change in second["changes"] if change["what"] == "target"]
    assert change == f"ai-edge-litert from {first['target']['identity']['ai-edge-litert']} to 99.0"
    assert len(quantgate.artifacts("recording")) == before + 1

    # Neither another device's times nor the host's can stand in for those of the one that was judged.
    evaluation = quantgate.artifacts("evaluation")[0]
    for target in (device.url, None):
        speed = quantgate.speed(model=digits.int8, baseline_model=digits.float, dataset=digits.data, target=target)
        verdict = quantgate.gate(evaluation=evaluation, speed=speed, max_latency_ratio=1000)
        assert "that very device was not timed" in verdict.summary["reason"]


def test_slow_samples_late_in_the_data_count_towards_the_latency(quantgate, device):
    import onnx

    text = """<ir_version: 8, opset_import: ["": 17]> g (int64[1, 1] x) => (float[1] y) <int64[1] flat = {-1}> {
        size = Reshape(x, flat)  ones = ConstantOfShape(size)  waves = Sin(ones)  y = ReduceSum(waves) }"""
    onnx.save(onnx.parser.parse_model(text), model := quantgate.folder / "model.onnx")
    data = quantgate.npz(x=np.array([[1]] * 180 + [[2_000_000]] * 20))
    timing = quantgate.speed(model=model, baseline_model=model, dataset=data, target=device.url).summary["target"][
        "timing"
    ]
    assert timing["calls"] == 200
    assert timing["p99_ms"] > 5 * timing["p50_ms"]


def test_a_loss_is_put_down_to_the_delegate_and_one_that_takes_nothing_is_refused(quantgate, digits, device):
    library, log = stand_in_delegate(quantgate.folder), quantgate.folder / "log"
    values = {"model": digits.int8, "dataset": digits.data, "target": device.url, "delegate": library}
    with refused("takes none of the model's operators"):
        quantgate.record(**values, delegate_options=f"log={log},takes=0")
    values["delegate_options"] = f"log={log},takes=3"
    recording = quantgate.record(**values)
    from ai_edge_litert import schema_py_generated as schema

    operators = schema.Model.GetRootAs(tflite_of(digits.int8).read_bytes()).Subgraphs(0).OperatorsLength()
    assert recording.summary["target"]["delegated_share"] == 3 / operators
    evaluation = quantgate.evaluate(reference=digits.reference, candidate=recording, dataset=digits.data).summary
    by_quantization, by_kernels = (evaluation["on_host"][f"by_{name}"]["drop"] for name in ("quantization", "kernels"))
    assert [finding["code"] for finding in evaluation["findings"]] == ["target_kernels", "collapsed_output"]
    assert by_quantization["upper"] < 0.01 < 0.8 < by_kernels["lower"]
    assert by_quantization["estimate"] + by_kernels["estimate"] == pytest.approx(
        evaluation["accuracy"]["drop"]["estimate"]
    )
    assert quantgate.record(**values).reused
    stand_in_delegate(quantgate.folder, library.name, "-O2")
    assert not quantgate.record(**values).reused


def test_a_model_that_only_the_delegate_can_run_is_judged_without_the_host(quantgate, zoo, device):
    import tensorflow as tf

    model = zoo.tflite("for_an_npu", lambda x: {"y": tf.math.erf(x)}, spec("x", 1, 4), allow_custom_ops=True)
    delegate = {"delegate": stand_in_delegate(quantgate.folder), "delegate_options": "log=/dev/null,takes=1"}
    recording = quantgate.record(model=model, dataset=quantgate.npz(x=X), target=device.url, **delegate)
    evaluation = quantgate.evaluate(reference=quantgate.npz("float", y=X), candidate=recording).summary
    assert evaluation["target"]["delegated_share"] == 1
    assert any("not compared with the host" in sentence for sentence in evaluation["left_out"])


def test_an_unknown_or_changed_host_key_stops_everything(quantgate, zoo, device, monkeypatch):
    values, home = (
        {"model": zoo.dense(), "dataset": quantgate.npz(x=X), "target": device.url},
        quantgate.folder / ".ssh",
    )
    monkeypatch.setenv("HOME", str(quantgate.folder))
    home.mkdir()
    (home / "id_ed25519").symlink_to(device.client_home / ".ssh/id_ed25519")
    logins = (device.folder / "log").read_text().count("Accepted")
    for name, text in [
        ("config", "StrictHostKeyChecking no\nUserKnownHostsFile /dev/null\n"),
        ("config", "UserKnownHostsFile none\n"),
        ("config", ""),
        ("known_hosts", f"[127.0.0.1]:{device.port} {new_key(quantgate.folder / 'other')}"),
    ]:
        (home / name).write_text(text)
        with refused("host key"):
            quantgate.record(**values)
    assert (device.folder / "log").read_text().count("Accepted") == logins
    (home / "known_hosts").write_text(f"[127.0.0.1]:{device.port} {device.host_key}")
    (home / "config").write_text(f"Host board\nHostName 127.0.0.1\nPort {device.port}\n")
    assert quantgate.record(**values | {"target": "ssh://board"}).summary["count"] == 50


def test_a_connections_secrets_are_used_and_kept_nowhere(quantgate, zoo, device, monkeypatch):
    monkeypatch.setenv("HOME", str(quantgate.folder))
    with (device.folder / "authorized_keys").open("a") as file:
        file.write(new_key(quantgate.folder / "key", "open sesame"))
    key = (quantgate.folder / "key").read_text()
    login = SshLogin(
        host="127.0.0.1", port=device.port, user=getpass.getuser(), private_key=key, host_key=device.host_key
    )
    values = {"model": zoo.dense(), "dataset": quantgate.npz(x=X), "target": "board"}

    def record(**changed):
        return quantgate.record(**values, credentials=Credentials(ssh=login.model_copy(update=changed)))

    assert record(passphrase="open sesame").summary["target"]["name"] == "board"
    kept = b"".join(path.read_bytes() for path in quantgate.root.rglob("*") if path.is_file())
    assert b"sesame" not in kept and key.splitlines()[2].encode() not in kept
    for attempt in (
        lambda: record(passphrase="wrong sesame"),
        lambda: record(private_key=None, password="sesame"),
        lambda: quantgate.record(**values | {"target": "ssh://pi:sesame@127.0.0.1"}),
        lambda: quantgate.record(**values | {"target": "pi:sesame@127.0.0.1"}),
    ):
        with pytest.raises(InputError) as caught:
            attempt()
        assert "sesame" not in str(caught.value)
    with refused("in a DAG the id of an SSH connection"):
        quantgate.record(**values)


def test_a_runs_parameters_choose_no_host(quantgate, zoo, device):
    values = {"model": zoo.dense(), "dataset": quantgate.npz(x=X), "untrusted": ["target"]}
    for target in (device.url, "board"):
        with refused("target is for the DAG's author"):
            quantgate.record(**values, target=target)
    assert quantgate.record(**values, target="tflite-micro").summary["count"] == 50
    recording = quantgate.record(model=zoo.dense(), dataset=values["dataset"], target=device.url)
    assert "--allow-code" in quantgate.main("reproduce", recording)[1]


def test_what_a_device_lacks_is_named(quantgate, zoo, device):
    values = {"model": zoo.dense(), "dataset": quantgate.npz(x=X)}
    for python, words in [
        ("/absent/python", "No such file"),
        (bare_python(quantgate.folder / "empty", []) / "python", "No module named 'numpy'"),
        (bare_python(quantgate.folder / "numpy", ["numpy"]) / "python", "pip install ai-edge-litert"),
    ]:
        with refused(words):
            quantgate.record(**values, target=f"{device.url}{python}")


def test_after_a_pulled_cable_both_ends_give_up_and_the_next_try_resumes(quantgate, zoo, device, monkeypatch):
    monkeypatch.setattr(ssh, "SILENCE_SECONDS", 2.0)
    x = np.random.default_rng(0).normal(size=(600, 64)).astype("f")
    with Cable(device) as cable:
        values = {"model": zoo.heavy(), "dataset": quantgate.npz(x=x), "target": cable.url, "layer_samples": 0}
        cable.bytes_left = zoo.heavy().stat().st_size + 0.9 * x.nbytes
        with pytest.raises(QuantgateError, match="was lost") as caught:
            quantgate.record(**values)
        assert not isinstance(caught.value, InputError)
        wait_for(lambda: not [each for each in alive(device.processes()) if "python" in each.name()], 20)
        cable.bytes_left = float("inf")
        np.testing.assert_array_equal(quantgate.arrays("record", **values)["y"], bare_outputs(zoo.heavy(), x))
        assert quantgate.record(**values).summary["resumed"] > 0
    assert_nothing_is_left(device)


def test_a_run_waits_its_turn_and_a_kill_meanwhile_leaves_nothing(quantgate, zoo, device):
    def is_waiting():
        workers = {str(process.pid) for process in device.processes()}
        return any(
            "->" in line and workers & set(line.split()) for line in Path("/proc/locks").read_text().splitlines()
        )

    with open(worker._ALWAYS_THERE) as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        run = quantgate.start("record", "--model", zoo.dense(), "--dataset", quantgate.npz(x=X), "--target", device.url)
        wait_for(is_waiting)
        run.kill(), run.communicate()
        assert_nothing_is_left(device)
    assert not quantgate.artifacts()


def test_what_runs_on_a_device_imports_nothing_of_quantgate_and_parses_in_python_3_8():
    for path in [Path(worker.__file__), *ROOT.glob("airflow_plugin/core/backends/*/engine.py")]:
        assert "airflow_plugin" not in ast.unparse(ast.parse(path.read_text(), feature_version=(3, 8)))
