"""What a promoted version holds beside its model, and in which order it gets there."""

import dataclasses
import shutil

import pytest

from airflow_plugin.core.base.errors import QuantgateError
from airflow_plugin.core.execution.invocation import AirflowRun
from airflow_plugin.core.store.locations import RemoteLocation
from tests.support.nights import night, ship

pytestmark = pytest.mark.slow


@pytest.fixture
def labelled(quantgate, variants):
    """A .tflite with an assets.extra folder beside it."""
    (extras := quantgate.folder / "vendor" / "assets.extra").joinpath("de").mkdir(parents=True)
    for name in ("labels.txt", "de/labels.txt", ".DS_Store"):
        (extras / name).write_text("one")
    return shutil.copy(variants[0], extras.parent)


def test_changed_labels_are_a_new_version_and_all_that_is_copied_counts(quantgate, digits, labelled):
    assert ship(quantgate, digits, labelled, 1)["version"] == 1
    (quantgate.folder / "vendor/assets.extra/.DS_Store").write_text("clutter")
    assert ship(quantgate, digits, labelled, 2)["version"] == 1
    (quantgate.folder / "vendor/assets.extra/de/labels.txt").write_text("eins")
    assert ship(quantgate, digits, labelled, 3)["version"] == 2
    extras = quantgate.root / "promoted/p/2/assets.extra"
    assert (extras / "de/labels.txt").read_text() == "eins"
    assert sorted(path.name for path in extras.iterdir()) == ["de", "labels.txt", "tf_serving_warmup_requests"]


def test_in_object_storage_a_version_is_loadable_at_once_and_a_retry_finishes_it(
    quantgate, digits, labelled, monkeypatch
):
    promoted = f"memory://{quantgate.folder.name}"
    quantgate.store = quantgate.store.elsewhere(dataclasses.replace(quantgate.store.settings, promoted=promoted))
    version, upload = quantgate.store.locate(f"{promoted}/p/1"), RemoteLocation.upload

    def upload_only_one_file(location, source):
        if version.files():
            raise QuantgateError("the connection is lost")
        upload(location, source)

    model, verdict = night(quantgate, digits, labelled, 1)
    task = {"model": model, "verdict": verdict, "airflow_run": AirflowRun("p", "run1")}
    with monkeypatch.context() as patch, pytest.raises(QuantgateError, match="lost"):
        patch.setattr(RemoteLocation, "upload", upload_only_one_file)
        quantgate.promote(**task)
    assert list(version.files()) == ["model.tflite"]
    assert quantgate.promote(**task).summary["published"]
    assert (version / "assets.extra/de/labels.txt").read() == b"one"
