"""Splitting one labelled set into the tuning data of a repair and the evaluation data that judges it.

A sample's side is a hash of the seed and of its group, or else of its content. So the two sides can be prepared
apart, and a sample stays on its side however the set grows or is reordered.
"""

import numpy as np
from xxhash import xxh3_64_intdigest

from airflow_plugin.core.data.blocks import Array
from airflow_plugin.core.data.column_cells import read_cells, refuse_empty_groups
from airflow_plugin.core.data.source import Source
from airflow_plugin.core.specs.data import DEFAULT_TUNING_SHARE, DatasetSpec
from airflow_plugin.core.wording.errors import InputError


def rows_of_split(source: Source, spec: DatasetSpec) -> Array:
    catalog = source.whole_catalog()
    fingerprints = catalog.source_fingerprints()
    column = spec.group_by or source.description.window_column
    units = list(map(str, (read_cells(source, catalog, column, "group_by") if column else fingerprints).tolist()))
    if column:
        refuse_empty_groups(column, units)
    hashes = np.array([xxh3_64_intdigest(unit.encode(), spec.seed) for unit in units], np.uint64)
    is_for_tuning = hashes / 2**64 < (spec.tuning_share or DEFAULT_TUNING_SHARE)
    # Groups on both sides can hold the same sample, such as a silent frame. The evaluation keeps it.
    is_judged = np.isin(fingerprints, fingerprints[~is_for_tuning])
    rows = np.flatnonzero((~is_judged if spec.split == "tuning" else ~is_for_tuning)[: spec.count])
    if not len(rows):
        counted = f"{len(set(units)):,} {'groups' if column else 'samples'}"
        raise InputError(f"split is {spec.split}, but none of the {counted} fell to it; change tuning_share or seed")
    return rows
