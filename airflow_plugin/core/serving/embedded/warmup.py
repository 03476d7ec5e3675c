"""Warm-up requests: a TFRecord file beside a model, which a server runs before it reports the model as ready."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from airflow_plugin.core.data.record_framing import frame_record, read_record_groups
from airflow_plugin.core.formats.model_format import WARMUP_FILE
from airflow_plugin.core.serving.protocols.tensorflow_serving import SERVING_MESSAGES


def write_warmup_request(request: Any, extra_assets: Path) -> None:
    """Store one Predict request, unless the model came with requests of its own."""
    extra_assets.mkdir(exist_ok=True)
    if not (extra_assets / WARMUP_FILE).exists():
        log = SERVING_MESSAGES.PredictionLog()
        log.predict_log.request.CopyFrom(request)
        (extra_assets / WARMUP_FILE).write_bytes(frame_record(log.SerializeToString(deterministic=True)))


def read_warmup_requests(extra_assets: Path) -> Iterator[Any]:
    """Yield the Predict requests. The file may also hold those of methods that the embedded server lacks."""
    if not (extra_assets / WARMUP_FILE).is_file():
        return
    for group in read_record_groups(extra_assets / WARMUP_FILE):
        for payload in group.payloads:
            log = SERVING_MESSAGES.PredictionLog.FromString(payload.data)
            if log.HasField("predict_log"):
                yield log.predict_log.request
