"""Tiny real models, each built once."""

from functools import cached_property
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from airflow_plugin.demo import train_keras
from tests.support.running import Quantgate


def spec(name, *shape, dtype="float32"):
    return tf.TensorSpec(shape, dtype, name)


class Zoo:
    def __init__(self, folder):
        self.folder = folder

    def saved(self, name, function, *specs, module=None):
        path = self.folder / name
        if not path.exists():
            module = module or tf.Module()
            module.call = tf.function(function, input_signature=specs, autograph=False)
            tf.saved_model.save(module, str(path), signatures={"serving_default": module.call})
        return path

    def tflite(self, name, function, *specs, module=None, **settings):
        path = self.folder / f"{name}.tflite"
        if not path.exists():
            converter = tf.lite.TFLiteConverter.from_saved_model(str(self.saved(name, function, *specs, module=module)))
            for setting, value in settings.items():
                setattr(converter.target_spec if setting == "supported_ops" else converter, setting, value)
            path.write_bytes(converter.convert())
        return path

    def dense(self, batch=None, bias=0.0):
        weights = np.random.default_rng(0).normal(size=(4, 3)).astype("f")
        return self.tflite(f"dense_{batch}_{bias}", lambda x: {"y": x @ weights + bias}, spec("x", batch, 4))

    def quantized(self, name, function, shape, low, high, interface="int8"):
        def samples():
            yield from ([np.full((1, *shape), value, "f")] for value in (low, high))

        wide = [tf.lite.OpsSet.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8]
        return self.tflite(
            f"{name}_{interface}",
            function,
            spec("x", None, *shape),
            optimizations=[tf.lite.Optimize.DEFAULT],
            representative_dataset=samples,
            inference_input_type=tf.as_dtype(interface),
            inference_output_type=tf.as_dtype(interface),
            **({"supported_ops": wide} if interface == "int16" else {}),
        )

    def heavy(self):
        """About a millisecond for each sample of [64]."""
        weights = np.random.default_rng(0).normal(size=(256, 256)).astype("f") / 16

        def function(x):
            y = tf.tile(x[:, None, :], [1, 64, 4])
            for _ in range(12):
                y = tf.tanh(y @ weights)
            return {"y": tf.reduce_mean(y, axis=1)[:, :8]}

        return self.tflite("heavy", function, spec("x", None, 64))


class Digits:
    def __init__(self, folder):
        train_keras.train(folder)
        self.folder, self.quantgate = folder, Quantgate(folder)
        self.keras, self.data, self.pool = (folder / name for name in ("model.keras", "evaluation.npz", "pool.npz"))
        self.saved = self.quantgate.export(model=self.keras, format="saved_model")
        self.float = self.quantgate.export(model=self.saved, format="tflite")
        self.calibration = self.quantgate.sample(dataset=self.pool, count=200)
        self.int8 = self.quantgate.quantize(model=self.saved, calibration=self.calibration)
        self.reference = self.quantgate.record(model=self.float, dataset=self.data)
        self.candidate = self.quantgate.record(model=self.int8, dataset=self.data)

    @cached_property
    def model(self):
        return keras.saving.load_model(self.keras)

    def evaluate(self, quantgate, model):
        candidate = quantgate.record(model=model, dataset=self.data)
        return quantgate.evaluate(reference=self.reference, candidate=candidate, dataset=self.data)

    def on_pixels(self, quantgate):
        """Calibrated on 0 to 255, where the model takes 0 to 1."""
        pool = quantgate.npz("pixels", image=np.load(self.pool)["image"][:50] * 255)
        return quantgate.quantize(model=self.saved, calibration=pool)


def tflite_of(result):
    return Path(result.uri, "1", "model.tflite")


def compare(quantgate, model, data, **quantizing):
    reference = quantgate.record(model=quantgate.export(model=model, format="tflite"), dataset=data)
    candidate = quantgate.record(
        model=quantgate.quantize(model=model, **{"calibration": data} | quantizing), dataset=data
    )
    return quantgate.evaluate(reference=reference, candidate=candidate, dataset=data)
