"""The load client's cost against two other clients, and the embedded server's against none."""

import contextlib
import json
import os
import resource
import subprocess
import sys
import time

import grpc
import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

from airflow_plugin.core.base.processes import GuardedProcess
from airflow_plugin.core.serving.client import LARGE_MESSAGES
from benchmarks.measuring import QUANTGATE, in_turn, middle, quantgate, ratio, report, seconds
from benchmarks.perf_analyzer import run_perf_analyzer
from benchmarks.recording import bare_loop, side_by_side


@contextlib.contextmanager
def first_line_of(*command):
    with GuardedProcess(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as server:
        yield server.process.stdout.readline().strip()


def perf_analyzer(target, *options):
    """Its requests a second and its CPU seconds."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    requests_per_second, _ = run_perf_analyzer(target, "--service-kind", "tfserving", *options)
    return requests_per_second, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def usual_client(target, shape, count):
    """CPU milliseconds for each request of a client that builds it from tf.data with make_tensor_proto."""
    images = tf.data.Dataset.from_tensors(tf.random.truncated_normal(shape, 127, 60)).repeat(count).batch(1)
    with grpc.insecure_channel(target, [*LARGE_MESSAGES, ("grpc.enable_http_proxy", 0)]) as channel:
        stub, start = prediction_service_pb2_grpc.PredictionServiceStub(channel), time.process_time()
        for image in images:
            request = predict_pb2.PredictRequest()
            request.model_spec.name = "model"
            request.inputs["x"].CopyFrom(tf.make_tensor_proto(image))
            stub.Predict(request, 30)
        return 1000 * (time.process_time() - start) / count


def client_cost(shape, count):
    with first_line_of(sys.executable, "-m", "benchmarks.idle_server", ",".join(map(str, shape))) as target:

        def nvidia():
            """The difference between two lengths leaves its start-up out."""
            sizes = f"x:1,{','.join(map(str, shape))}"
            short, long = (
                perf_analyzer(target, "--sync", "--shape", sizes, "--request-count", n)[1]
                for n in (count // 10, count + count // 10)
            )
            return 1000 * (long - short) / count

        words = ["load-test", "--target", target, "--name", "model", "--requests", count]
        cost = in_turn(
            own=lambda: quantgate(*words).summary["resources"]["client_cpu_ms_per_request"],
            usual=lambda: usual_client(target, shape, count),
            nvidia=nvidia,
        )
    report(
        f"requests of {shape}: {middle(cost['own']):.3f} ms of CPU each, "
        f"{ratio(cost['own'], cost['usual'])} the tf.data "
        f"client's, {ratio(cost['own'], cost['nvidia'])} perf_analyzer's"
    )


def slow_model(folder):
    """A float model of 5 ms or a little more on this machine."""
    weights, x = np.random.default_rng(0).normal(size=(3, 3, 32, 32)).astype("f") / 17, np.ones((50, 32, 32, 3), "f")
    for depth in (int(8 * 1.25**step) for step in range(30)):

        def function(x, depth=depth):
            y = tf.nn.conv2d(x, weights[:, :, :3], 1, "SAME")
            for _ in range(depth):
                y = tf.nn.relu(tf.nn.conv2d(y, weights, 1, "SAME"))
            return tf.reduce_mean(y, [1, 2])

        concrete = tf.function(function, autograph=False).get_concrete_function(tf.TensorSpec([1, 32, 32, 3]))
        (path := folder / "slow.tflite").write_bytes(
            tf.lite.TFLiteConverter.from_concrete_functions([concrete], tf.Module()).convert()
        )
        if (each := min(seconds(lambda: bare_loop(path, x)) for _ in range(2)) / len(x)) >= 0.005:
            return path, each


def run(folder):
    os.environ["no_proxy"] = "127.0.0.1"
    client_cost([49, 10, 1], 5000)
    client_cost([224, 224, 3], 3000)
    model, each = slow_model(folder)
    x = np.ones((2000, 32, 32, 3), "f")
    with first_line_of(*QUANTGATE, "serve", "--model", model, "--port", 0, "--json") as line:
        target = json.loads(line)["summary"]["target"]
        rates = in_turn(
            inside=lambda: len(x) / seconds(lambda: side_by_side(model, x)),
            own=lambda: quantgate(
                "load-test", "--target", target, "--name", "model", "--concurrency", 4, "--requests", 2000
            ).summary["samples_per_second"],
            nvidia=lambda: perf_analyzer(target, "--concurrency-range", 4, "-p", 2000, "-s", 50)[0],
        )
    report(
        f"a model of {1000 * each:.1f} ms: the embedded server reaches "
        f"{ratio(rates['own'], rates['inside'])} of in-process"
    )
    report(f"its throughput by our client is {ratio(rates['own'], rates['nvidia'])} that by perf_analyzer")
    tiny = tf.function(lambda x: x + 1, autograph=False).get_concrete_function(tf.TensorSpec([1, 4]))
    (folder / "tiny.tflite").write_bytes(tf.lite.TFLiteConverter.from_concrete_functions([tiny], tf.Module()).convert())
    for count in (100_000, 1_000_000):
        used = quantgate(
            "load-test", "--model", folder / "tiny.tflite", "--requests", count, "--concurrency", 4
        ).summary["resources"]
        report(
            f"after {count:,} requests: client {used['client_memory_mb']:.0f} MB, "
            f"server {used['server_memory_mb']:.0f} MB"
        )
