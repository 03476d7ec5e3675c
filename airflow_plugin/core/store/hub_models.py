"""Models on the Hugging Face Hub, named as `hf://ORG/NAME[@REVISION]`, or one file as `hf://ORG/NAME[@REVISION]/FILE`."""

import glob
import re
import time
from collections.abc import Callable
from pathlib import Path

from airflow_plugin.core.base.errors import InputError, QuantgateError
from airflow_plugin.core.base.tools import require_modules
from airflow_plugin.core.documents.model import ModelSource

WEIGHTS = (("*.safetensors",), ("pytorch_model*.bin", "*/pytorch_model.bin"))
"""The patterns of a model's weights. The second are pickles, and are taken only where there are none of the first."""
_URI = re.compile(
    r"hf://(?P<name>[\w.-]+/[\w.-]+)(@(?P<revision>refs/pr/\d+|[^/@]+))?(/(?P<file>(?!(.*/)?\.\./)[^/@][^@]*?))?/?"
)
_DESCRIPTIONS = ("*.json", "*.txt", "*.model", "*.jinja")
_OTHER_FRAMEWORKS = ["onnx/*", "openvino/*", "coreml/*", "checkpoint-*"]
_SECONDS_BEFORE_EACH_TRY = (0, 1, 3)
_TIMEOUT_SECONDS = 10
_REFUSALS = (400, 401, 403, 404)


def is_hub_uri(text: str) -> bool:
    """The Hub's datasets are read as any other object storage is."""
    return text.startswith("hf://") and not text.startswith(("hf://datasets/", "hf://buckets/"))


def names_a_repository(text: str) -> bool:
    return is_hub_uri(text) and not _parsed(text)["file"]


def source_of(pinned: str | None) -> ModelSource | None:
    if not (pinned and is_hub_uri(pinned)):
        return None
    parts = _parsed(pinned)
    return ModelSource(name="/".join(filter(None, parts.group("name", "file"))), revision=parts["revision"])


def _parsed(uri: str) -> re.Match[str]:
    if parts := _URI.fullmatch(uri):
        return parts
    raise InputError(f"{uri} should read hf://ORG/NAME or hf://ORG/NAME@REVISION, and then /FILE for one of its files")


def download_from_hub(
    uri: str, folder: Path, with_weights: bool, token: str | None, note: Callable[[str], None]
) -> tuple[str, Path]:
    """Link the files into the folder, from the Hub's own cache. Return a URI that names this very commit, and the path.

    No file of code is among them. Without a token, the library takes HF_TOKEN or that of `hf auth login`.
    """
    require_modules("huggingface_hub")
    name, revision, file = _parsed(uri).group("name", "revision", "file")
    if file:  # An .onnx may keep its weights in a file beside it.
        choices = [[glob.escape(file) + ending for ending in ("", "_data", ".data")]]
    else:
        choices = [[*_DESCRIPTIONS, *weights] for weights in (WEIGHTS if with_weights else [()])]
    for patterns in choices:
        snapshot, names = _snapshot(uri, name, revision, patterns, token, note)
        if file in names or (not file and (not with_weights or any(map(_holds_weights, names)))):
            break
    else:
        example = f"hf://{name}/onnx/model.onnx"
        fault = f'no file "{file}"' if file else f"no PyTorch weights; name one of its files, as in {example}"
        raise InputError(f"hf://{name} has {fault}")
    for each in names:
        (folder / each).parent.mkdir(parents=True, exist_ok=True)
        (folder / each).symlink_to((snapshot / each).resolve())
    return f"hf://{name}@{snapshot.name}" + (f"/{file}" if file else ""), folder / (file or "")


def _holds_weights(name: str) -> bool:
    return "/" not in name and name.endswith((".safetensors", ".bin"))


def _snapshot(
    uri: str, name: str, revision: str | None, patterns: list[str], token: str | None, note: Callable[[str], None]
) -> tuple[Path, list[str]]:
    """Return the commit's folder in the cache, and those of its files that match. Others may lie there too."""
    import huggingface_hub as hub
    from huggingface_hub.utils import disable_progress_bars, filter_repo_objects

    ignored = _OTHER_FRAMEWORKS if _DESCRIPTIONS[0] in patterns else None

    def download(is_online: bool) -> tuple[Path, list[str]]:
        if is_online:  # The download itself would take any failure, also a refusal, as a reason to use its cache.
            hub.HfApi(token=token).model_info(name, revision=revision, timeout=_TIMEOUT_SECONDS)
        with disable_progress_bars():
            folder = hub.snapshot_download(
                name,
                revision=revision,
                allow_patterns=patterns,
                ignore_patterns=ignored,
                token=token,
                local_files_only=not is_online,
            )
        present = sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file())
        return Path(folder), list(filter_repo_objects(present, allow_patterns=patterns, ignore_patterns=ignored))

    outage = "HF_HUB_OFFLINE is set"
    for seconds in () if hub.is_offline_mode() else _SECONDS_BEFORE_EACH_TRY:
        time.sleep(seconds)
        try:
            return download(is_online=True)
        except Exception as error:  # Those of the connection have no class in common with the library's own.
            if getattr(error, "errno", None):  # The disk's.
                raise
            status = getattr(getattr(error, "response", None), "status_code", None)
            if status in _REFUSALS or isinstance(error, hub.errors.HFValidationError):
                raise InputError(
                    f"the Hub has no {uri} that you may read; check its name and revision. "
                    "For a private or gated model, set HF_TOKEN, or in Airflow the setting hub_conn_id"
                ) from None
            outage = f"status {status}" if status else type(error).__name__  # Its words could hold the token.
    try:
        snapshot, names = download(is_online=False)
    except OSError:
        names = []
    if not names:
        raise QuantgateError(f"the Hub cannot be reached ({outage}), and {uri} is not in its cache")
    note(f"the Hub cannot be reached ({outage}), so {uri} is taken from its cache, at revision {snapshot.name[:12]}")
    return snapshot, names
