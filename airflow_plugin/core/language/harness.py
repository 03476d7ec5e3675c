"""Pairing the files that lm-evaluation-harness writes with --log_samples, so that each benchmark's drop is judged."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from airflow_plugin.core.base.errors import InputError, quoted
from airflow_plugin.core.base.values import digest_json
from airflow_plugin.core.data.text.delimited import read_text
from airflow_plugin.core.documents.evaluation import Evaluation
from airflow_plugin.core.documents.measurements import Measurement, MetricLabel
from airflow_plugin.core.documents.model import LANGUAGE_MODEL
from airflow_plugin.core.metrics.definitions import MeanOf
from airflow_plugin.core.metrics.resampling import compare_metric
from airflow_plugin.core.store.inputs import LocalInput
from airflow_plugin.core.store.listing import list_files

_FILE_NAME = re.compile(r"samples_(?P<task>.+?)(_\d{4}-\d\d-\d\dT[\d.-]+)?\.jsonl")
_SHARES = re.compile(r"(.*_)?(acc|em|f1|exact_match)(_norm|_bytes|_mutual_info)?|pass(@|_at_)\d+")
"""The metrics that are means of a score from 0 to 1, where higher is better. Others, such as BLEU, are not."""
_UNNAMED = "benchmark"


class _Sample(NamedTuple):
    content: tuple[str | None, ...]
    """The harness's hashes of the document, the prompt and the right answer."""
    scores: dict[str, Any]


_Samples = dict[tuple[str, str, int], _Sample]
"""By task, filter and document."""


def holds_harness_samples(item: LocalInput) -> bool:
    return (
        not item.manifest
        and any(name.lower().endswith(".jsonl") for name in list_files(item.path)[1])
        and ('"doc_id"' in read_text(_files_of(item)[0]).lstrip().partition("\n")[0])
    )


def _files_of(item: LocalInput) -> list[Path]:
    base, names = list_files(item.path)
    return [base / name for name in names if name.lower().endswith(".jsonl")]


def evaluate_harness_samples(reference: LocalInput, candidate: LocalInput) -> Evaluation:
    expected, actual = _read(reference), _read(candidate)
    names = [{task for task, _, _ in side} for side in (expected, actual)]
    if len(names[0]) == len(names[1]) == 1 and _UNNAMED in names[0] | names[1]:  # A file was renamed.
        name = max(names[0] | names[1], key=lambda task: task != _UNNAMED)
        expected, actual = ({(name, *key[1:]): sample for key, sample in side.items()} for side in (expected, actual))
    _refuse_other_samples(expected, actual)
    groups, keys_by_benchmark = _groups_in(reference), defaultdict(list)
    for key in expected:
        keys_by_benchmark[groups.get(key[0], key[0])].append(key)
    left_out: list[str] = []
    by_benchmark = [list(_measure(name, keys, expected, actual, left_out)) for name, keys in keys_by_benchmark.items()]
    if not (firsts := [measurements[0] for measurements in by_benchmark if measurements]):
        raise InputError(f"reference has no metric that is a mean of scores from 0 to 1. {' '.join(left_out)}")
    if unjudged := [name for name, found in zip(keys_by_benchmark, by_benchmark, strict=True) if not found]:
        raise InputError(f"{quoted(unjudged)} cannot be judged, so give the other files alone. {' '.join(left_out)}")
    return Evaluation(
        task=LANGUAGE_MODEL,
        setup={"benchmarks": ", ".join(keys_by_benchmark)},
        settings={},
        count=len({(task, document) for task, _, document in expected}),
        labelled=True,
        dataset_digest=digest_json(sorted([*key, *map(str, sample.content)] for key, sample in expected.items())),
        identical_outputs=reference.origin.digest == candidate.origin.digest,
        reference=None,
        candidate=None,
        calibration=None,
        calibration_overlap=None,
        measurements=[found for measurements in by_benchmark for found in measurements],
        also_gated=[found.name for found in firsts[1:]],
        left_out=left_out,
    )


def _read(item: LocalInput) -> _Samples:
    samples: _Samples = {}
    for path in _files_of(item):
        task = named["task"] if (named := _FILE_NAME.fullmatch(path.name)) else _UNNAMED
        for number, line in enumerate(read_text(path).split("\n"), 1):
            try:
                if not line.strip():
                    continue
                row = json.loads(line)
                key = (task, str(row.get("filter", "none")), int(row["doc_id"]))
                names = row.get("metrics") or filter(_SHARES.fullmatch, row)
                sample = _Sample(
                    tuple(map(row.get, ("doc_hash", "prompt_hash", "target_hash"))), {name: row[name] for name in names}
                )
            except (ValueError, LookupError, TypeError, AttributeError):
                raise InputError(
                    f"{path}, line {number:,} is damaged, or is no sample of lm-evaluation-harness"
                ) from None
            if samples.setdefault(key, sample) is not sample:
                raise InputError(
                    f"{item.argument} has the document {key[2]} of {task} twice; give the files of one run"
                )
    if not samples:
        raise InputError(f"{item.argument} holds no samples of lm-evaluation-harness, and the other side does")
    return samples


def _refuse_other_samples(expected: _Samples, actual: _Samples) -> None:
    if unpaired := sorted(expected.keys() ^ actual.keys()):
        task, _, document = unpaired[0]
        raise InputError(
            f"{len(unpaired):,} samples are on one side only, such as the document {document} of {task}; "
            "run both models on the same tasks, with the same limit"
        )
    for place, what in enumerate(("documents", "prompts", "right answers")):
        if other := [key for key, sample in expected.items() if sample.content[place] != actual[key].content[place]]:
            raise InputError(
                f"the two runs had other {what} in {len(other):,} samples, such as the document {other[0][2]} of "
                f"{other[0][0]}; run both with the same task version, shots, seed and chat template"
            )


def _groups_in(item: LocalInput) -> dict[str, str]:
    """A folder's results say which tasks make up one benchmark, as the 57 subjects of MMLU do."""
    base, names = list_files(item.path)
    parents: dict[str, str] = {}
    for name in (name for name in names if re.fullmatch(r"(.*/)?results[^/]*\.json", name)):
        try:
            parts = json.loads(read_text(base / name)).get("group_subtasks", {})
            parents |= {task: group for group, tasks in parts.items() for task in tasks if task != group}
        except (ValueError, AttributeError, TypeError):
            raise InputError(f"{base / name} is damaged") from None
    for _ in parents:
        parents = {task: parents.get(group, group) for task, group in parents.items()}
    return parents


def _measure(
    benchmark: str, keys: list[tuple[str, str, int]], expected: _Samples, actual: _Samples, left_out: list[str]
) -> Iterator[Measurement]:
    """The first metric of the first filter bears the benchmark's own name, and is the one that is gated."""
    by_metric = defaultdict(list)
    for key in keys:
        for metric in expected[key].scores:
            by_metric[key[1], metric].append(key)
    has_filters, is_first = len({kind for kind, _ in by_metric}) > 1, True
    for (kind, metric), own in by_metric.items():
        scores = [[side[key].scores.get(metric) for key in own] for side in (expected, actual)]
        if not (
            _SHARES.fullmatch(metric)
            and all(isinstance(score, int | float) and 0 <= score <= 1 for side in scores for score in side)
        ):
            left_out.append(f"The {metric} of {benchmark} is no mean of scores from 0 to 1, and is left out.")
            continue
        words = [metric, *[kind] * has_filters]
        label = MetricLabel(
            name=benchmark if is_first else ".".join([benchmark, *words]),
            title=f"{benchmark} {' '.join(words)}",
            unit="share",
        )
        values = np.array(scores, float)
        reference, candidate = (
            {"score": side} for side in (values.astype(bool) if np.isin(values, (0, 1)).all() else values)
        )
        found = compare_metric(MeanOf(label, "score"), reference, candidate).overall
        if found.drops:  # The evaluation's samples are those of all benchmarks together.
            found.drops.counted_as = "questions"
        yield found
        is_first = False
