import contextlib
import dataclasses
import shutil

import numpy as np
import pytest

from airflow_plugin.core.execution.untrusted import refuse_untrusted
from airflow_plugin.core.stages.export.spec import ExportSpec
from airflow_plugin.core.store.store import Store
from tests.support.running import refused

X = np.arange(4000, dtype="f").reshape(-1, 4)


def test_paths_from_a_run_must_stay_under_the_roots(quantgate):
    (root := quantgate.folder / "data").mkdir()
    secret, _ = quantgate.npz("secret", x=X), quantgate.npz("data/fine", x=X)
    (root / "link.npz").symlink_to(secret)
    (root / "folder").mkdir()
    (root / "folder" / "inner.npz").symlink_to(secret)
    (quantgate.folder / "data2").mkdir()
    outside = [
        secret,
        root / ".." / "secret.npz",
        root / "link.npz",
        root / "folder",
        root / "l*.npz",
        quantgate.npz("data2/x", x=X),
    ]
    for path in (*outside, f"file://{secret}", "memory://elsewhere/x.npz", quantgate.folder / "absent.npz"):
        with refused("configured roots"):
            quantgate.dataset(source=path, untrusted=["source"])
    assert quantgate.dataset(source=root / "fine.npz", untrusted=["source"]).summary["count"] == 1000
    with refused("DAG's author"):
        quantgate.evaluate(reference=secret, candidate=secret, metric="os:system", untrusted=["metric"])


@pytest.fixture
def root(quantgate):
    (quantgate.folder / "data").mkdir()
    return quantgate.folder / "data"


@pytest.mark.slow
@pytest.mark.parametrize("effect", ["ReadFile", "WriteFile", "SaveV2"])
def test_a_saved_model_that_reaches_files_is_code(quantgate, zoo, root, effect):
    import tensorflow as tf

    path = str(quantgate.folder / "private.txt")
    effects = {
        "ReadFile": lambda: tf.io.read_file(path),
        "WriteFile": lambda: tf.io.write_file(path, "text"),
        "SaveV2": lambda: tf.raw_ops.SaveV2(prefix=path, tensor_names=["a"], shape_and_slices=[""], tensors=[1.0]),
    }

    def function(x):
        with tf.control_dependencies([effects[effect]()]):
            return {"y": x + 1}

    model = shutil.copytree(zoo.saved(effect, function, tf.TensorSpec([None, 4], name="x")), root / "model")
    with refused(effect, "only the DAG's author"):
        quantgate.record(model=model, dataset=quantgate.npz(x=X), untrusted=["model"])
    assert list(quantgate.folder.glob("private*")) == []


@pytest.mark.slow
def test_a_keras_2_archive_with_a_lambda_is_code_and_its_layers_alone_are_not(quantgate, root):
    import tf_keras

    layers = tf_keras.layers
    for name, layer in {"lambda": layers.Lambda(lambda x: x + 1), "plain": layers.Activation("gelu")}.items():
        inputs = tf_keras.Input([4])
        tf_keras.Model(inputs, layer(layers.Dense(2)(inputs) * 2)).save(root / f"{name}.keras")
    with refused("a Lambda layer", "only the DAG's author"):
        quantgate.export(model=root / "lambda.keras", format="tflite", untrusted=["model"])
    assert quantgate.export(model=root / "plain.keras", format="tflite", untrusted=["model"]).uri


@pytest.mark.slow
def test_ordinary_models_can_come_from_a_run_but_not_with_a_link_that_leads_out(quantgate, digits, zoo, root):
    saved = shutil.copytree(f"{digits.saved.uri}/1", root / "saved")
    for model in (saved, shutil.copy(digits.keras, root)):
        assert quantgate.export(model=model, format="tflite", untrusted=["model"]).uri
    secret = quantgate.npz("secret", x=X)
    for model, folder in [(saved, saved / "assets"), (shutil.copy(zoo.dense(), root), root / "assets.extra")]:
        folder.mkdir(exist_ok=True)
        (folder / "labels.txt").symlink_to(secret)
        with refused("no link that leads out"):
            quantgate.quantize(model=model, mode="dynamic", untrusted=["model"])


@pytest.mark.parametrize(
    ("uri", "is_admitted"),
    [("models:/digits/3", True), ("models:/digits@best", True), ("models:/digits2/1", False), ("runs:/1/model", False)],
)
def test_a_run_names_only_the_mlflow_models_that_are_among_the_roots(quantgate, uri, is_admitted):
    store = Store(dataclasses.replace(quantgate.store.settings, roots=("/data", "models:/digits")))
    with contextlib.nullcontext() if is_admitted else refused("configured roots"):
        refuse_untrusted(ExportSpec.build({"model": uri, "format": "tflite"}), ["model"], store)
