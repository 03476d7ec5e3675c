import functools
import importlib.metadata
import os
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import settings

from tests.support.running import Quantgate

os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true", "TF_CPP_MIN_LOG_LEVEL": "3"}
os.environ["GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"] = "false"  # With it, gcsfs asks Google's own service about a bucket.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

ROOT = Path(__file__).parents[1]
_DATA = Path(os.environ.get("QUANTGATE_REFERENCE_DATA") or ROOT.parent / "shared" / "data").absolute()


@pytest.fixture(scope="session", autouse=True)
def _own_home(tmp_path_factory):
    """No test reads the developer's settings, or writes to their store or their Airflow."""
    for name in list(os.environ):
        if name.startswith(("QUANTGATE_", "AIRFLOW")) and "_TEST_" not in name and name != "QUANTGATE_TOOLS":
            del os.environ[name]
    for name in ("TF_SERVING_PATH", "POPLAR_SDK_PATH"):
        os.environ.pop(name, None)
    home = tmp_path_factory.mktemp("home")
    os.environ |= {"QUANTGATE_HOME": str(home), "AIRFLOW_HOME": str(home / "airflow")}
    # Pruning looks into the temporary folder, which other groups of tests use at the same time.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        os.chmod(temporary, 0o1777)  # PostgreSQL runs as a user of its own.
        os.environ["TMPDIR"] = tempfile.tempdir = temporary
        yield
        del os.environ["TMPDIR"]
        tempfile.tempdir = None


@pytest.fixture(scope="session", autouse=True)
def _versions_read_once():
    """Every stage asks for them, and no test installs anything into this environment."""
    with mock.patch("importlib.metadata.version", functools.cache(importlib.metadata.version)):
        yield


@pytest.fixture
def quantgate(tmp_path):
    return Quantgate(tmp_path)


@pytest.fixture(scope="session")
def reference_data():
    if not _DATA.is_dir():
        pytest.skip(f"the reference data is not at {_DATA}; set QUANTGATE_REFERENCE_DATA")
    return _DATA


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    from tests.support.zoo import Zoo

    return Zoo(tmp_path_factory.mktemp("zoo"))


@pytest.fixture(scope="session")
def digits(tmp_path_factory):
    """The demo's model and data, with its float and INT8 exports and their recordings."""
    from tests.support.zoo import Digits

    return Digits(tmp_path_factory.mktemp("digits"))


@pytest.fixture(scope="module")
def _device(tmp_path_factory):
    from tests.support.devices import SSHD, Device

    if not SSHD:
        pytest.skip("there is no sshd; install OpenSSH's server")
    with Device(tmp_path_factory.mktemp("device")) as running:
        yield running


@pytest.fixture
def device(_device, monkeypatch):
    monkeypatch.setenv("HOME", str(_device.client_home))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    return _device


@pytest.fixture(scope="module")
def _chromium():
    """Playwright keeps an event loop running in this thread, so it must not outlive the tests that need it."""
    import shutil

    from playwright.sync_api import sync_playwright

    if not (program := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        pytest.skip("there is no chromium on PATH")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=quiet)


@pytest.fixture
def browser(_chromium):
    """A page of Airflow's that stays open keeps polling and drawing, and takes a third of a core from later tests."""
    yield _chromium
    for context in _chromium.contexts:
        context.close()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A causal language model."""
    from tests.support.language import TinyModel

    return TinyModel(tmp_path_factory.mktemp("tiny"))
