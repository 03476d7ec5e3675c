import io
import json
import zipfile
from pathlib import Path

import pytest

from airflow_plugin.web.downloads import Downloads, stored_artifact
from airflow_plugin.web.nights import downloads_of_the_night, state_on
from airflow_plugin.web.versions import VersionPages
from tests.support.running import refused

pytestmark = pytest.mark.slow


def received(downloads, kind):
    download = downloads.open(kind)
    return download.name, b"".join(download.pieces)


def of_the_night(nights, date):
    return downloads_of_the_night(nights.site, state_on(nights.site, "p", date))


def test_a_files_name_says_whether_its_model_may_ship(quantgate, nights):
    recipe = quantgate.recipe_file(mode="int8")
    models = [nights.run(1, recipe=recipe), nights.run(1.1), nights.run(1.2, max_size_bytes=10)]
    quantgate.main("rollback", "--pipeline", "p")
    names = ["p-version-1.onnx", "p-version-2-WITHDRAWN.onnx", "p-2026-03-03-DID-NOT-PASS.onnx"]
    for day, (model, name) in enumerate(zip(models, names, strict=True), 1):
        content = Path(model.uri, "1/model.onnx").read_bytes()
        assert received(of_the_night(nights, f"2026-03-0{day}"), "model") == (name, content)
    version = VersionPages(nights.site, "p").downloads(3)
    assert received(version, "model") == (
        "p-version-3.onnx",
        (quantgate.root / "promoted/p/3/model.onnx").read_bytes(),
    )
    assert json.loads(received(version, "recipe")[1])["recipe"]["mode"] == "int8"
    assert b"<h1>Pass" in received(version, "report")[1]


@pytest.mark.parametrize("fault", ["has changed", "is a link", "is missing"])
def test_a_damaged_file_never_arrives_whole(nights, tmp_path, fault):
    file = Path(nights.run(1).uri, "1/model.onnx")
    content = file.read_bytes()
    file.rename(tmp_path / "elsewhere")
    if fault == "has changed":
        file.write_bytes(content[::-1])
    elif fault == "is a link":
        file.symlink_to(tmp_path / "elsewhere")
    with refused(fault):
        VersionPages(nights.site, "p").downloads(1).open("model")


def test_only_an_artifacts_path_is_followed(quantgate, nights):
    path = nights.run(1).artifact.path_in_store
    assert stored_artifact(quantgate.store, path)
    assert not any(
        stored_artifact(quantgate.store, other) for other in (f"../store/{path}", f"{quantgate.root}/{path}")
    )


def test_a_model_with_assets_also_comes_as_a_zip_file_and_a_comparison_offers_its_winner(quantgate, digits, tmp_path):
    (tmp_path / "own/assets.extra").mkdir(parents=True)
    (tmp_path / "own/assets.extra/labels.txt").write_text("zero\n")
    (tmp_path / "own/m.tflite").write_bytes(content := Path(digits.int8.uri, "1/model.tflite").read_bytes())
    models = [digits.on_pixels(quantgate), quantgate.quantize(model=tmp_path / "own/m.tflite")]
    verdicts = [quantgate.gate(evaluation=digits.evaluate(quantgate, model)) for model in models]
    downloads = Downloads(quantgate.store, quantgate.compare(verdicts=verdicts).artifact)
    assert received(downloads, "model")[1] == content
    with zipfile.ZipFile(io.BytesIO(received(downloads, "folder")[1])) as archive:
        assert (archive.read("model.tflite"), archive.read("assets.extra/labels.txt")) == (content, b"zero\n")
