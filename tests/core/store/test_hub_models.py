"""Models named as hf://, from a hub on loopback. The library reads its address once, so these run the real command."""

import dataclasses
import json
import zipfile

import pytest

from airflow_plugin.core.execution.untrusted import refuse_untrusted
from airflow_plugin.core.stages.export.spec import ExportSpec
from tests.support.hub import Hub
from tests.support.onnx_models import convolutions, images
from tests.support.running import refused

pytestmark = pytest.mark.slow
URI = "hf://team/model/onnx/model.onnx"


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path / "hub-cache") as hub:
        hub.first = hub.commit({"onnx/model.onnx": convolutions(tmp_path / "first.onnx").read_bytes()})
        yield hub
        hub.shutdown()


def export(quantgate, hub, uri=URI, **variables):
    return quantgate.command("export", "--model", uri, "--format", "onnx", "--json", env=hub.environment | variables)


def test_the_revision_is_pinned_and_a_new_one_is_named_as_the_change(quantgate, hub, tmp_path):
    data = quantgate.npz(x=images(200))

    def night(day):
        options = ["--dataset", data, "--min-sqnr-db", 5, "--pipeline", "p", "--date", f"2026-03-0{day}", "--json"]
        return json.loads(quantgate.command("check", "--model", URI, *options, env=hub.environment).stdout)

    first = night(1)
    assert first["summary"]["source"] == {"name": "team/model/onnx/model.onnx", "revision": hub.first}
    second = hub.commit({"onnx/model.onnx": convolutions(tmp_path / "second.onnx", seed=1).read_bytes()})
    (change,) = night(2)["summary"]["changes"]
    assert change["detail"] == f"team/model/onnx/model.onnx from revision {hub.first[:12]} to {second[:12]}"
    assert quantgate.command("reproduce", first["uri"], env=hub.environment).returncode == 0


def test_an_outage_is_retried_and_then_the_cache_stands_in(quantgate, hub):
    without_a_cache = export(quantgate, hub, HF_HUB_OFFLINE="1")
    assert (without_a_cache.returncode, "is not in its cache" in without_a_cache.stderr) == (3, True)
    hub.failures_left = 1
    assert "cache" not in (retried := export(quantgate, hub)).stderr
    hub.failures_left = 1000
    cached = export(quantgate, hub)
    assert f"cannot be reached (status 503), so {URI} is taken from its cache" in cached.stderr
    assert json.loads(cached.stdout)["summary"] == json.loads(retried.stdout)["summary"]


def test_a_private_model_needs_its_token_which_is_never_stored(quantgate, hub):
    hub.token = "hf_verysecret"
    assert (done := export(quantgate, hub, HF_TOKEN=hub.token)).returncode == 0
    stored = b"".join(path.read_bytes() for path in quantgate.root.rglob("*") if path.is_file())
    assert b"verysecret" not in stored + (done.stdout + done.stderr).encode()
    revoked = export(quantgate, hub, HF_TOKEN="hf_another")
    assert (revoked.returncode, "set HF_TOKEN" in revoked.stderr) == (2, True)


def test_code_in_a_repository_is_neither_fetched_nor_run(quantgate, hub, tmp_path):
    with zipfile.ZipFile(tmp_path / "model.pt2", "w") as archive:
        archive.writestr("model/archive_format", "pt2")
    modules = [{"type": "own.Encoder"}, {"type": "sentence_transformers.models.Pooling"}]
    files = {"config.json": b"{}", "model.safetensors": b"0", "modules.json": json.dumps(modules).encode()}
    hub.commit(files | {"own.py": b"raise SystemExit", "model.pt2": (tmp_path / "model.pt2").read_bytes()})
    assert 'needs the code "own.Encoder"' in export(quantgate, hub, "hf://team/model").stderr
    assert set(hub.downloads) == set(files)
    assert "runs code, so it cannot come from the Hub" in export(quantgate, hub, "hf://team/model/model.pt2").stderr


@pytest.mark.parametrize(
    ("root", "uri", "is_allowed"),
    [
        ("/data", "hf://team/model", False),
        ("hf://team", "hf://team/model/onnx/model.onnx", True),
        ("hf://team", "hf://team-b/model", False),
        ("hf://team/model", "hf://team/model-b", False),
        ("hf://team", "hf://team/model@refs/pr/7", False),
        ("hf://team/model@v1", "hf://team/model@v1", True),
        ("hf://team/model@v1", "hf://team/model", False),
    ],
)
def test_a_trigger_names_only_what_the_roots_allow(quantgate, root, uri, is_allowed):
    store = quantgate.store.elsewhere(dataclasses.replace(quantgate.store.settings, roots=(root,)))
    spec = ExportSpec(model=uri, format="onnx")
    refuse_untrusted(spec, [], store)
    if is_allowed:
        refuse_untrusted(spec, ["model"], store)
    else:
        with refused("must lie under one of the configured roots"):
            refuse_untrusted(spec, ["model"], store)
