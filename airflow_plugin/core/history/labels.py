"""The labels that the store remembers for a pipeline, or outside a pipeline for one float model."""

from airflow_plugin.core.documents.labels import LabelsFile
from airflow_plugin.core.store.artifact import new_attempt_name
from airflow_plugin.core.store.store import Store

_LISTS_KEPT = 30


class RememberedLabels:
    """Files are only added, so runs at the same time lose nothing. Their names sort by time."""

    def __init__(self, store: Store, owner: str, is_a_pipeline: bool) -> None:
        """Outside a pipeline, a list may be answered after the model has changed, so all models share their lists."""
        root = store.root / "labels"
        self._folders = {
            "given": root / owner / "given",
            "asked": root / (owner if is_a_pipeline else "model=any") / "asked",
        }

    def read(self, with_lists: bool) -> list[LabelsFile]:
        """Return them from the oldest on."""
        return [
            found
            for kind in ("given", "asked")[: 1 + with_lists]
            for name in self._names(kind)
            if (found := self._read(kind, name))
        ]

    def add(self, new: LabelsFile) -> None:
        if new.labels and (new.labels.by_sample or new.labels.by_file):
            self._write("given", LabelsFile(labels=new.labels))
        lists, asked = self._names("asked"), LabelsFile(asked=new.asked)
        if new.asked and not (lists and self._read("asked", lists[-1]) == asked):
            self._write("asked", asked)
            for name in lists[: 1 - _LISTS_KEPT]:
                (self._folders["asked"] / name).remove()

    def _names(self, kind: str) -> list[str]:
        return sorted(name for name in self._folders[kind].children() if name.endswith(".json") and name[0] != ".")

    def _read(self, kind: str, name: str) -> LabelsFile | None:
        content = (location := self._folders[kind] / name).read()
        return LabelsFile.parse(content, location) if content else None

    def _write(self, kind: str, file: LabelsFile) -> None:
        (self._folders[kind] / f"{new_attempt_name()}.json").write(file.to_bytes())
