"""A task's inputs and outputs as OpenLineage names them. Only Airflow's OpenLineage provider calls for this module."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from airflow.providers.openlineage.extractors import OperatorLineage
from openlineage.client.event_v2 import Dataset
from openlineage.client.facet_v2 import dataset_version_dataset

from airflow_plugin.core.execution.invocation import Result
from airflow_plugin.core.store.locations import is_url, locate
from airflow_plugin.core.store.mlflow_models import is_mlflow_uri


def lineage_of(named_inputs: Mapping[str, str], result: Result | None) -> Any:
    """`named_inputs` are the paths as the task was given them. A stage's result knows their digests too."""
    inputs: dict[str, str | None] = dict.fromkeys(named_inputs.values())
    outputs = []
    if result and result.inputs:
        inputs = {origin.uri: origin.digest for origin in result.inputs.values()}
    if result and result.artifact:
        outputs.append(_dataset(result.artifact.uri, result.artifact.manifest.digest))
    elif result and result.summary.get("location") and result.summary.get("published", True):  # A new version.
        outputs.append(_dataset(result.summary["location"], result.summary["model_digest"]))
    return OperatorLineage(inputs=[_dataset(uri, digest) for uri, digest in inputs.items()], outputs=outputs)


def _dataset(uri: str, digest: str | None) -> Any:
    if is_mlflow_uri(uri):
        namespace, name = "mlflow", uri
    elif is_url(uri):
        parts = urlsplit(uri)
        # Before the @ stands an Airflow connection, which is no part of the name. In Azure's URLs it is the container.
        bucket = parts.netloc if parts.netloc.endswith(".core.windows.net") else parts.netloc.rpartition("@")[2]
        namespace, name = f"{parts.scheme}://{bucket}", uri.partition(parts.netloc)[2].lstrip("/")
    else:
        namespace, name = "file", locate(uri).uri
    facets: Any = {"version": dataset_version_dataset.DatasetVersionDatasetFacet(digest)} if digest else {}
    return Dataset(namespace, name, facets=facets)
