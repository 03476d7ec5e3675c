"""Telling samples apart by their content: whether two sides hold the same ones, and which are copies."""

from typing import NamedTuple

import numpy as np

from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.base.wording import option
from airflow_plugin.core.data.blocks import Array, fingerprint, fingerprints_from_text
from airflow_plugin.core.data.checksums import Checksum, hash_arrays
from airflow_plugin.core.data.source import column_names, read_cells, refuse_empty_groups
from airflow_plugin.core.documents.evaluation import CLASS_NAMES
from airflow_plugin.core.documents.measurements import class_name
from airflow_plugin.core.documents.model import Calibration
from airflow_plugin.core.stages.evaluate.pairing import AlignedSource, Pairing


class RecordedContent(NamedTuple):
    is_same: bool
    """False also where the recordings name different datasets and cannot tell more."""
    different_samples: int


def compare_recorded_content(pairing: Pairing) -> RecordedContent:
    """Tell whether both models were fed the same samples. One source under two preprocessings is neither yes nor no."""
    reference, candidate = pairing.reference.index, pairing.candidate.index
    if reference is None or candidate is None or reference.dataset_digest == candidate.dataset_digest:
        return RecordedContent(True, 0)
    if reference.fed_checksum is None or candidate.fed_checksum is None:
        return RecordedContent(False, 0)
    were_fed_alike = reference.fed_checksum == candidate.fed_checksum
    different = _count_different(pairing.reference_outputs, pairing.candidate_outputs)
    if were_fed_alike and not _is_reordered(pairing.reference_outputs, pairing.candidate_outputs):
        return RecordedContent(True, 0)
    return RecordedContent(False, different)


def refuse_other_dataset(pairing: Pairing, dataset_digest: str, argument: str = "dataset") -> None:
    """Refuse a dataset that holds the samples of neither recording. The same samples in another form are fine."""
    dataset = pairing.dataset
    sides = [(pairing.reference, pairing.reference_outputs), (pairing.candidate, pairing.candidate_outputs)]
    indexes = [recording.index for recording, _ in sides if recording.index]
    recorded = [outputs for recording, outputs in sides if recording.knows_its_inputs]
    if dataset is None or not recorded or dataset_digest in [index.dataset_digest for index in indexes]:
        return
    different = min(_count_different(outputs, dataset) for outputs in recorded)
    if not different:
        return
    is_reordered = any(_is_reordered(outputs, dataset) for outputs in recorded)
    if not is_reordered and _checksum_of(dataset) in [index.fed_checksum for index in indexes]:
        return
    fault = "are in another order than" if is_reordered else "hold other values than"
    raise InputError(
        f"{argument} is not what the models were recorded on: {different:,} of its {len(dataset.catalog):,} samples "
        f"{fault} the recorded ones. Give the dataset that was recorded, or if this one is meant, "
        f"add {option('ignore', 'different_data')}"
    )


def _count_different(one: AlignedSource, other: AlignedSource) -> int:
    return int(np.count_nonzero(one.fingerprints() != other.fingerprints()))


def _is_reordered(one: AlignedSource, other: AlignedSource) -> bool:
    is_same_set = np.array_equal(np.sort(one.fingerprints()), np.sort(other.fingerprints()))
    return is_same_set and _count_different(one, other) > 0


def _checksum_of(dataset: AlignedSource) -> str:
    checksum = Checksum()
    for block in dataset.source.read():
        checksum.add(hash_arrays(block))
    return str(checksum)


def input_fingerprints(pairing: Pairing) -> Array | None:
    """Return a hash of each sample's input, from a recording or else the dataset. Plain files of outputs have none."""
    if pairing.candidate.knows_its_inputs:
        return pairing.candidate_outputs.fingerprints()
    if pairing.reference.knows_its_inputs:
        return pairing.reference_outputs.fingerprints()
    return pairing.dataset.fingerprints() if pairing.dataset else None


def calibrated_on(calibration: Calibration, pairing: Pairing, group_by: str | None) -> Array | None:
    """Mark the samples that the candidate was calibrated on, if their inputs are known. Groups are set aside whole."""
    if (samples := input_fingerprints(pairing)) is None:
        return None
    was_seen = np.isin(samples, fingerprints_from_text(calibration.fingerprints))
    groups = groups_of(pairing, group_by) if calibration.set_aside else None
    return np.asarray((was_seen if groups is None else np.isin(groups, groups[was_seen])) & ~pairing.is_background)


def tuned_on(pairing: Pairing, hashes: Array) -> Array:
    """Mark the samples that a repair saw. The dataset's own arrays also show those that it read from another file."""
    was_seen = np.isin(pairing.candidate_outputs.fingerprints(), hashes)
    if dataset := pairing.dataset:
        as_stored = np.concatenate([fingerprint(block.arrays) for block in dataset.source.read()])
        was_seen |= np.isin(dataset.in_order(as_stored), hashes)
    return np.asarray(was_seen & ~pairing.is_background)


def first_of_each_sample(pairing: Pairing, groups: Array | None) -> Array | None:
    """Return the rows that are left without copies, or None if nothing tells what the samples were.

    A copy has the input and the label of an earlier sample. With groups, only a whole group can be a copy, since a
    group is one piece of evidence already, and its score may be a mean over all of its samples.
    """
    inputs = input_fingerprints(pairing)
    if inputs is None:
        return None
    distinct_inputs = 1 + np.count_nonzero(np.diff(np.sort(inputs)))  # np.unique takes many times as long on hashes.
    if distinct_inputs == len(inputs):
        return np.arange(len(inputs))
    columns = [inputs] if pairing.labels is None else [inputs, pairing.labels.astype(np.uint64)]
    if pairing.targets:
        columns.append(pairing.targets.fingerprints())
    if pairing.reference.index is None and pairing.candidate.index is None:
        # Beside plain outputs, a dataset may be there only for its labels, with filler in place of the inputs.
        if distinct_inputs == 1:
            return None
        columns += [pairing.reference_outputs.fingerprints(), pairing.candidate_outputs.fingerprints()]
    hashes = fingerprint({"all": np.stack(columns, axis=1)})
    if groups is None:
        return np.sort(np.unique(hashes, return_index=True)[1])
    group_hashes = np.zeros(groups.max() + 1, np.uint64)
    np.add.at(group_hashes, groups, hashes)
    return np.flatnonzero(np.isin(groups, np.unique(group_hashes, return_index=True)[1]))


class Column(NamedTuple):
    values: list[str]
    """The distinct ones."""
    places: Array
    """Each sample's place among them."""

    @classmethod
    def of(cls, cells: Array) -> "Column":
        values, places = np.unique(cells, return_inverse=True)
        return cls(list(map(str, values.tolist())), places)

    def of_rows(self, rows: Array | None) -> "Column":
        return self if rows is None else Column(self.values, self.places[rows])


def read_column(pairing: Pairing, name: str, argument: str) -> Column:
    dataset = pairing.dataset
    is_own_column = dataset is not None and name in column_names(dataset.source)
    if not is_own_column and name in CLASS_NAMES and pairing.labels is not None:
        labels, places = np.unique(pairing.labels, return_inverse=True)
        return Column([class_name(pairing.class_names, label) or str(label) for label in labels.tolist()], places)
    if dataset is None:
        raise InputError(f'{argument} names the column "{name}", but no dataset was given')
    return Column.of(dataset.in_order(read_cells(dataset.source, dataset.catalog, name, argument)))


def groups_of(pairing: Pairing, group_by: str | None) -> Array | None:
    """Return each sample's group. Without `group_by`, the windows of one recording are one."""
    name = group_by or (pairing.dataset.source.description.window_column if pairing.dataset else None)
    if name is None:
        return None
    column = read_column(pairing, name, "group_by")
    refuse_empty_groups(name, column.values)
    return column.places
