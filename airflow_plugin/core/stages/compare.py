"""Put several verdicts side by side, and name the smallest model that passes."""

from airflow_plugin.core.documents.base import Json
from airflow_plugin.core.execution.job import Job
from airflow_plugin.core.gate.comparison import COMPARISON, Comparison, Entry
from airflow_plugin.core.gate.verdict import VERDICT, Verdict
from airflow_plugin.core.report.pages import REPORT, comparison_page
from airflow_plugin.core.specs.judging import CompareSpec
from airflow_plugin.core.wording.errors import InputError


def run(spec: CompareSpec, job: Job) -> Json:
    entries, datasets = [], set()
    for name, item in job.inputs.items():
        item.expect("verdict")
        path = item.path / VERDICT if item.path.is_dir() else item.path
        verdict = Verdict.parse(path.read_bytes(), item.origin.uri)
        if not (found := verdict.evaluation) or not found.candidate:
            raise InputError(f"{name}: this verdict has no evaluation of a model, so it has no size to compare")
        settings = found.candidate.settings
        parts = [
            settings.get("mode", "as given"),
            found.calibration and f"{found.calibration.count:,} samples",
            settings.get("keep_float") and f"{', '.join(settings['keep_float'])} in float",
        ]
        datasets.add(found.dataset_digest)
        entries.append(
            Entry(
                name=", ".join(filter(None, parts)),
                uri=item.origin.uri,
                model_digest=found.candidate.digest,
                synthetic=bool(verdict.synthetic),
                **verdict.model_dump(include={"verdict", "accepted", "reason", "figures"}),
            )
        )
    if len(datasets) > 1:
        raise InputError("the verdicts rest on different evaluation data, so they cannot be compared")
    entries.sort(key=lambda entry: (entry.figures.size_bytes, entry.figures.drop or 0, -(entry.figures.sqnr_db or 0)))
    best = next((entry for entry in entries if entry.accepted), None)
    comparison = Comparison(smallest_passing=best and best.name, models=entries)
    (job.output / COMPARISON).write_bytes(comparison.to_bytes())
    (job.output / REPORT).write_text(comparison_page(comparison), encoding="utf-8")
    return comparison.model_dump(mode="json")
