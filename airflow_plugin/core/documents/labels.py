"""Labels that people gave to disagreements, and the lists that asked for them. Both go by a hash of each sample."""

from airflow_plugin.core.base.values import Value
from airflow_plugin.core.documents.base import Document

LIST_FILE, PAGE_FILE = "to_label.csv", "to_label.html"
"""They lie beside an evaluation that has disagreements with no label."""


class Labels(Value):
    kind: str
    names: str | None = None
    """Digests of the kind and number of the classes, and of their names. A label means nothing under others."""
    by_sample: dict[str, list[int]] = {}
    """The classes of each sample, of which a classifier's has one."""
    by_file: dict[str, dict[str, str]] = {}
    """For the digest of each file that was read: the samples that its ids named. It may be given again for years."""


class LabelsFile(Document):
    """What one evaluation learned and asked. Its artifact holds it, and the store keeps a copy under labels/."""

    FORMAT = "quantgate.labels"
    FILE_NAME = "labels.json"

    labels: Labels | None = None
    asked: dict[str, str] = {}
    """The sample behind each id in the list. An id is often a row's number, and names another sample tomorrow."""
