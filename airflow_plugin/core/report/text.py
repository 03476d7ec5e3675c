"""A stage's summary as a few lines, for a terminal or a task log."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain

from airflow_plugin.core.base.errors import quoted
from airflow_plugin.core.base.values import Json
from airflow_plugin.core.base.wording import show
from airflow_plugin.core.documents.comparison import ComparisonSummary
from airflow_plugin.core.documents.evaluation import EvaluationSummary, Finding, JudgedSlice
from airflow_plugin.core.documents.history import with_warning_count
from airflow_plugin.core.documents.language import KL_DIVERGENCE
from airflow_plugin.core.documents.load_test import LoadTestSummary
from airflow_plugin.core.documents.measurements import MetricSummary
from airflow_plugin.core.documents.model import QuantizeSummary
from airflow_plugin.core.documents.repair import RepairSummary
from airflow_plugin.core.documents.target import HostComparison, TargetFacts
from airflow_plugin.core.documents.tensor import format_shape
from airflow_plugin.core.documents.verdict import VerdictSummary

Row = tuple[str, str]
"""A label, and the text beside it."""
_MAX_LIST_ITEMS = 8
_MAX_SLICES = 5
_NUMBERS_THAT_ARE_NAMES = ("pid", "port", "version", "restores", "seed", "id")
_MARKUP = re.compile(r"[\\`*\[\]<>|~&$#]|(?<![^\W_])_|_(?![^\W_])|\.(?=[^\W\d])")
"""What can start markup within a line, or make a name look like a host's. An underscore between two letters cannot."""
_BECOMES_A_LINK = re.compile(r"(?<=@)|(?<=:)(?=\S*[/:])|(?<=www)(?=\.)|(?<=#)(?=\d)", re.IGNORECASE)
"""The places that make a mention, an address, an emoji or an issue's number of plain text, even if it is escaped."""
_WORD_JOINER = "\u2060"


def summary_rows(command: str, summary: Json) -> list[Row]:
    """Return the rows of any command's summary. One that has no wording of its own is listed key by key."""
    if command == "gate":
        rows = _verdict_rows(VerdictSummary.model_validate(summary))
    elif command == "evaluate" or (command == "baseline" and "outputs" in summary):
        rows = _evaluation_rows(EvaluationSummary.model_validate(summary))
    elif command == "load-test":
        rows = _load_test_rows(LoadTestSummary.model_validate(summary))
    elif command == "repair":
        rows = _repair_rows(RepairSummary.model_validate(summary))
    elif command == "quantize":
        rows = _quantize_rows(QuantizeSummary.model_validate(summary))
    elif command == "compare":
        rows = _comparison_rows(ComparisonSummary.model_validate(summary))
    else:
        target = summary.get("target") if isinstance(summary.get("target"), dict) else None
        rows = _rows_by_key({name: value for name, value in summary.items() if name != "notes" and value is not target})
        rows = chain(rows, _target_rows(TargetFacts.model_validate(target) if target else None, None))
    return [(label, printable(text)) for label, text in rows]


def printable(text: str) -> str:
    """Spell out control characters, since names come from users' files and must not steer a terminal."""
    return "".join(
        character if character.isprintable() or character == "\n" else repr(character)[1:-1] for character in text
    )


def _as_text(value: object, key: str = "") -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name} {_as_text(item, name)}" for name, item in value.items() if item not in (None, []))
    if isinstance(value, list):
        more = f", and {len(value) - _MAX_LIST_ITEMS:,} more" if len(value) > _MAX_LIST_ITEMS else ""
        return f"[{', '.join(map(_as_text, value[:_MAX_LIST_ITEMS]))}{more}]"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return show(value)
    if isinstance(value, int) and not key.endswith(_NUMBERS_THAT_ARE_NAMES):
        return f"{value:,}"
    return str(value)


def _rows_by_key(summary: Json) -> Iterator[Row]:
    for name, value in summary.items():
        if name == "uris":
            yield from (("", uri) for uri in value)
        elif isinstance(value, dict) and value and all(isinstance(item, dict) for item in value.values()):
            # A row for each of the "inputs", say, labelled "input".
            yield from ((name.removesuffix("s"), f'"{key}": {_as_text(item)}') for key, item in value.items())
        elif value not in (None, {}):
            yield name.replace("_", " "), "none" if value == [] else _as_text(value, name)


def _target_rows(target: TargetFacts | None, on_host: HostComparison | None) -> Iterator[Row]:
    yield from target.rows() if target else ()
    if on_host:
        yield "kernels", str(on_host)


def _finding_rows(findings: Sequence[Finding], label: str = "finding") -> Iterator[Row]:
    for finding in findings:
        evidence = re.sub(r"^[A-Z](?=[a-z ])", lambda letter: letter[0].lower(), finding.evidence).removesuffix(".")
        samples = f", as in {quoted(finding.samples)}" if finding.samples else ""
        yield label, f"{finding.title}: {evidence}{samples}. {finding.next_step} [{finding.code}]"


def _verdict_rows(summary: VerdictSummary) -> Iterator[Row]:
    figures, metric = summary.figures, summary.figures.main_metric
    allowed = " (allowed)" if summary.accepted and summary.verdict != "pass" else ""
    speed_only = ": only speed was checked" if summary.verdict == "pass" and figures.samples is None else ""
    yield "verdict", with_warning_count(summary.verdict.upper() + allowed, len(summary.warnings)) + speed_only
    if summary.accepted:
        yield from _finding_rows(summary.warnings, "warning")
    yield "reason", summary.reason
    if metric.reference is not None:
        reference, candidate = show(metric.reference, metric.unit), show(metric.candidate, metric.unit)
        yield metric.title, f"{reference} reference, {candidate} candidate, on {figures.evidence}"
    if KL_DIVERGENCE.name in summary.metrics:
        for other in list(summary.metrics.values())[1:]:
            before = f"{show(other.reference, other.unit)} reference, " * other.by_labels
            yield other.name.replace("_", " "), f"{before}{show(other.candidate, other.unit)} candidate"
    if summary.provenance.recipe:
        yield "recipe", str(summary.provenance.recipe)
    if summary.size and summary.size.reference and summary.size.ratio:
        in_float = f"{show(summary.size.reference.bytes, 'bytes')} in float ({show(summary.size.ratio, 'ratio')})"
        yield "size", f"{show(figures.size_bytes, 'bytes')}, against {in_float}"
    elif figures.size_bytes:
        yield "size", show(figures.size_bytes, "bytes")
    if speed := summary.speed:
        slower = ", so it is slower than float here" if speed.is_slower else ""
        yield "speed", speed.comparison + slower
    yield from _target_rows(summary.target, summary.on_host)
    if figures.p50_ms and not summary.target:
        latency = f"p50 {show(figures.p50_ms, 'ms')}, p99 {show(figures.p99_ms, 'ms')}"
        yield "serving", f"{latency}, {show(figures.samples_per_second, 'samples/s')}"
    for check in summary.checks:
        if check.status != "pass" and check.detail not in summary.reason:
            yield check.status, check.in_full
    if not summary.accepted:  # The reasons for a rejection come first.
        yield from _finding_rows(summary.warnings, "warning")
    findings = [finding for finding in summary.findings if finding not in (*summary.warnings, *summary.symptoms)]
    yield from _finding_rows(findings[:1])
    if summary.symptoms:
        yield "symptoms", " ".join(f"{symptom.title} [{symptom.code}]." for symptom in summary.symptoms)
    yield from _finding_rows(findings[1:])
    for change in summary.changes:
        yield "changed", f"{change.what}: {change.detail}"
    if summary.last_good_date and not summary.changes:
        # A verdict on plain files of outputs does not know the model behind them.
        model = summary.provenance.model if figures.samples is None else summary.provenance.candidate
        unknown = "" if model else ", but the model is not known"
        yield "changed", f"nothing since the last good run ({summary.last_good_date}){unknown}"
    if summary.synthetic:
        yield "synthetic data", ", ".join(summary.synthetic)
    for label, source in (("source", summary.source), ("candidate", summary.provenance.candidate_source)):
        if source:
            yield label, str(source)
    yield from summary.setup.items()


def _evaluation_rows(summary: EvaluationSummary) -> Iterator[Row]:
    distinct = summary.distinct or summary.count
    judged = summary.judged or distinct
    copies = f", of which {distinct:,} are distinct" if distinct < summary.count else ""
    copies += f", and {judged:,} were not calibrated on" if judged < distinct else ""
    groups = f", in {summary.groups:,} groups" if summary.groups else ""
    yield "samples", f"{summary.count:,}{copies}{groups}" + (" (synthetic)" if summary.synthetic else "")
    if metrics := list(summary.metrics.values()):
        yield from _metric_rows(metrics)
        yield from _slice_rows(summary.slices, metrics[0])
    if shift := summary.threshold:
        for label, side in (
            ("reference", shift.reference),
            ("candidate", shift.candidate),
            ("restored", shift.restored),
        ):
            yield (
                "threshold",
                f"{label} at {side.threshold!r}: {side.false_alarms:,} false alarms, {side.misses:,} misses",
            )
    if summary.agreement is not None:
        interval = summary.agreement_interval
        ends = f" (95%: {show(interval.lower, 'share')} to {show(interval.upper, 'share')})" if interval else ""
        yield "agreement", f"{show(summary.agreement, 'share')}{ends} of {judged:,} samples"
    for name, errors in summary.outputs.items():
        if errors.sqnr_db is None and not errors.non_finite:  # Only its task can compare it.
            continue
        largest, mean = show(errors.max_absolute_error), show(errors.mean_absolute_error)
        text = f'"{name}": SQNR {show(errors.sqnr_db, "dB")}, largest error {largest}, mean {mean}'
        if worst := errors.worst_cosine:
            text += f", cosine {show(errors.cosine)} pooled and {show(worst.cosine)} in the worst sample ({worst.id})"
        yield "output", text
    if summary.metric and summary.metric.non_finite:
        yield "metric", f"{summary.metric.name} has no mean: {summary.metric.why_missing(judged)}"
    elif summary.metric:
        yield "metric", _as_text(summary.metric.model_dump(mode="json", exclude_defaults=True))
    if summary.size.candidate and summary.size.ratio:
        yield (
            "size",
            f"{show(summary.size.candidate.bytes, 'bytes')}, {show(summary.size.ratio, 'ratio')} the reference",
        )
    yield from _target_rows(summary.target, summary.on_host)
    if summary.to_label is not None:
        yield "disagreements", f"{summary.labelled:,} with a label, and {summary.to_label:,} to label"
    if summary.batches:
        yield "recorded", summary.batches
    if (again := summary.in_batches) and again.metrics:
        rows = dict(_metric_rows(list(again.metrics.values())))
        yield "in batches", f"{rows['candidate']} {again.batches}, a drop of {rows.get('drop', 'unknown size')}"
    yield from _finding_rows(summary.findings)
    yield from (("left out", sentence) for sentence in summary.left_out)


def _metric_rows(metrics: list[MetricSummary]) -> Iterator[Row]:
    for side in ("reference", "candidate"):
        yield side, ", ".join(f"{metric.title} {show(getattr(metric, side), metric.unit)}" for metric in metrics)
    main = metrics[0]
    if main.drop:
        estimate, lower, upper = (
            show(end, main.drop_unit) for end in (main.drop.estimate, main.drop.lower, main.drop.upper)
        )
        text = f"{estimate} (95%: {lower} to {upper})"
        if main.drops and main.drops.lost_and_gained:
            lost, gained = main.drops.lost_and_gained
            text += f"; {lost:,} lost, {gained:,} gained"
        yield "drop", text


def _slice_rows(slices: list[JudgedSlice], metric: MetricSummary) -> Iterator[Row]:
    for part in slices[:_MAX_SLICES]:
        values = f"{metric.title} {show(part.reference, metric.unit)} to {show(part.candidate, metric.unit)}"
        ends = (
            f"{show(part.drop.lower, metric.drop_unit)} to {show(part.drop.upper, metric.drop_unit)}"
            if part.drop
            else ""
        )
        yield (
            "slice",
            f"{part.title}: {part.why_undefined or values}, on {part.samples:,} samples" + (ends and f", drop {ends}"),
        )
    if len(slices) > _MAX_SLICES:
        yield "", "The report lists the other slices, which lose less."


def _quantize_rows(summary: QuantizeSummary) -> Iterator[Row]:
    mode = summary.mode or summary.found_mode
    how = f", in mode {mode}" * bool(mode) + ", as it was given" * (summary.mode is None)
    yield "model", f"{show(summary.size_bytes, 'bytes')} of {summary.format}{how}"
    if summary.calibration_samples:
        yield "calibration", f"{summary.calibration_samples:,} samples"
    if summary.operators and summary.float_operators is not None:
        which = f", which are {quoted(summary.float_operators, _MAX_LIST_ITEMS)}" if summary.float_operators else ""
        yield "float operators", f"{len(summary.float_operators):,} of {summary.operators:,}{which}"
    if summary.float_weights:
        yield "float weights", show(summary.float_weights, "share")
    if summary.simulated_int8:
        yield "kernels", "INT8 is only simulated in float"
    if summary.tensor_types:
        types = ", ".join(f"{count} {kind}" for kind, count in summary.tensor_types.items())
        yield "tensors", f"{types}; {summary.bits_per_weight:.2f} bits a weight"
    for label, tensors in (("input", summary.inputs), ("output", summary.outputs)):
        for name, tensor in tensors.items():
            yield label, f'"{name}", {tensor["dtype"]} {format_shape(tensor["shape"])}'
    yield "digest", summary.digest


def _repair_rows(summary: RepairSummary) -> Iterator[Row]:
    chosen = summary.chosen
    yield "repaired", "yes" if summary.repaired else "not needed" if summary.within_budget else "no"
    yield "reason", summary.reason
    yield "mode", summary.recipe.mode
    for label, layers in (("in float", summary.recipe.keep_float), ("in 16 bits", summary.recipe.int16_layers)):
        if layers:
            yield label, ", ".join(layers)
    for words, error, _ in summary.wins():
        yield "step", f"{words}: the outputs' error is {show(error, 'share')} of how much they vary"
    yield from summary.costs()
    if chosen.operators:
        yield "float operators", f"{chosen.float_operators:,} of {chosen.operators:,}"
    yield "trials", f"{summary.trials} on {summary.tuning_samples:,} tuning samples, and {summary.probes} probes"


def _load_test_rows(summary: LoadTestSummary) -> Iterator[Row]:
    yield "valid", "yes" if summary.valid else f"no: {'; '.join(summary.invalid_reasons)}"
    yield "server", summary.server + (", with synthetic data" if summary.synthetic else "")
    failed = f"{summary.failed:,} failed" + (f" ({_as_text(summary.errors)})" if summary.errors else "")
    yield "requests", f"{summary.completed:,} completed, {failed}, {summary.answers_checked:,} answers checked"
    yield "throughput", show(summary.samples_per_second, "samples/s")
    yield "latency", ", ".join(f"{name} {show(value, 'ms')}" for name, value in summary.latency_ms)
    for point in summary.sweep:
        load = f"rate {point.rate:g}" if point.rate else f"concurrency {point.concurrency}"
        figures = f"{show(point.samples_per_second, 'samples/s')}, p99 {show(point.latency_ms.p99, 'ms')}"
        yield load, figures + ("" if point.valid else " (invalid)")
    if search := summary.search:
        rate = f"{show(search.highest_rate, 'count')} a second within {show(search.p99_ms, 'ms')}"
        yield "highest rate", f"{rate}, limited by {search.limited_by or 'the search'}"
    if baseline := summary.baseline:
        latency, throughput = show(baseline.latency_ratio, "ratio"), show(baseline.throughput_ratio, "ratio")
        yield "over baseline", f"latency {latency}, throughput {throughput} (medians over pairs of windows)"


def _comparison_rows(summary: ComparisonSummary) -> Iterator[Row]:
    yield "smallest passing", summary.smallest_passing or "none"
    if summary.winner and summary.winner.model_file:
        yield "its file", summary.winner.model_file
    yield from _finding_rows(summary.warnings, "warning")
    for model in summary.models:
        figures = model.figures
        size, drop = show(figures.size_bytes, "bytes"), show(figures.drop, figures.main_metric.drop_unit)
        budget, median = show(figures.budget, figures.main_metric.drop_unit), show(figures.p50_ms, "ms")
        verdict = with_warning_count(model.verdict, len(model.warnings))
        yield verdict, f"{model.name}: {size}, drop {drop}, budget {budget}, p50 {median}"


def verdict_markdown(summary: VerdictSummary) -> str:
    return "\n".join(_lines(summary.without_samples())) + "\n"


def headline_markdown(headline: str, reason: str) -> str:
    return f"## {_escaped(headline)}\n\n**Reason:** {_escaped(reason)}\n"


def _lines(summary: VerdictSummary) -> Iterator[str]:
    yield headline_markdown(summary.headline, summary.reason)
    yield "| Result | Check | Value | Limit |\n|---|---|--:|--:|"
    for check in summary.checks:
        cells = (check.status, check.title.rstrip(","), show(check.value, check.unit), check.limit_in_words)
        yield f"| {' | '.join(map(_escaped, cells))} |"
    yield ""
    for label, text in summary_rows("gate", summary.to_json()):
        if label not in ("verdict", "reason"):
            yield f"- **{_escaped(label[0].upper() + label[1:])}:** {_escaped(text)}"


def _escaped(text: str) -> str:
    """Make sure that names from users' files are shown as they are, and do nothing."""
    one_line = printable(" ".join(text.split()))
    return _MARKUP.sub(r"\\\g<0>", _BECOMES_A_LINK.sub(_WORD_JOINER, one_line))
