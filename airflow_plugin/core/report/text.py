"""A stage's summary as a few lines, for a terminal or a task log."""

from collections.abc import Iterator

from airflow_plugin.core.documents.base import Json
from airflow_plugin.core.wording.numbers import show

Row = tuple[str, str]


def summary_rows(command: str, summary: Json) -> list[Row]:
    writers = {"gate": _verdict, "evaluate": _evaluation, "load-test": _load_test, "compare": _comparison}
    if command == "baseline" and "outputs" in summary:
        command = "evaluate"
    rows = writers.get(command, _plain)({name: value for name, value in summary.items() if name != "notes"})
    return [(name, printable(text)) for name, text in rows]


def printable(text: str) -> str:
    """Names come from users' files, and must not steer a terminal."""
    return "".join(mark if mark.isprintable() or mark == "\n" else repr(mark)[1:-1] for mark in text)


def _value(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name} {_value(item)}" for name, item in value.items() if item not in (None, []))
    if isinstance(value, list):
        more = f", and {len(value) - 8:,} more" if len(value) > 8 else ""
        return f"[{', '.join(map(_value, value[:8]))}{more}]"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return (
        show(value)
        if isinstance(value, float)
        else f"{value:,}"
        if isinstance(value, int) and value < 1e10
        else str(value)
    )


def _plain(summary: Json) -> Iterator[Row]:
    for name, value in summary.items():
        if name == "uris":
            yield from (("", uri) for uri in value)
        elif isinstance(value, dict) and value and all(isinstance(item, dict) for item in value.values()):
            yield from ((name.removesuffix("s"), f'"{key}": {_value(item)}') for key, item in value.items())
        elif value not in (None, {}):
            yield name.replace("_", " "), "none" if value == [] else _value(value)


def _findings(summary: Json) -> Iterator[Row]:
    for finding in summary["findings"]:
        yield "finding", f"{finding['title']}. {finding['evidence']} {finding['next_step']}"


def _verdict(summary: Json) -> Iterator[Row]:
    figures = summary["figures"]
    allowed = " (allowed)" if summary["accepted"] and summary["verdict"] != "pass" else ""
    yield "verdict", summary["verdict"].upper() + allowed
    yield "reason", summary["reason"]
    if figures["reference_top1"] is not None:
        ours, theirs = (show(figures[f"{side}_top1"], "share") for side in ("reference", "candidate"))
        yield "top-1", f"{ours} reference, {theirs} candidate, on {figures['samples']:,} samples"
    if figures["size_bytes"]:
        yield "size", show(figures["size_bytes"], "bytes")
    if figures["p50_ms"]:
        latency = f"p50 {show(figures['p50_ms'], 'ms')}, p99 {show(figures['p99_ms'], 'ms')}"
        yield "serving", f"{latency}, {show(figures['samples_per_second'], 'samples/s')}"
    yield from (
        (check["status"], check["detail"])
        for check in summary["checks"]
        if check["status"] != "pass" and check["detail"] not in summary["reason"]
    )
    yield from _findings(summary)
    yield from (("changed", f"{change['what']}: {change['detail']}") for change in summary["changes"])
    if summary["last_good_date"] and not summary["changes"]:
        yield "changed", f"nothing since the last good run ({summary['last_good_date']})"
    if summary["synthetic"]:
        yield "synthetic data", ", ".join(summary["synthetic"])


def _evaluation(summary: Json) -> Iterator[Row]:
    yield "samples", f"{summary['count']:,}" + (" (synthetic)" if summary["synthetic"] else "")
    if accuracy := summary["accuracy"]:
        for side in ("reference", "candidate"):
            yield (
                side,
                f"top-1 {show(accuracy[side]['top1'], 'share')}, top-5 {show(accuracy[side]['top5'], 'share')}",
            )
        estimate, lower, upper = (show(accuracy["drop"][end], "points") for end in ("estimate", "lower", "upper"))
        yield (
            "drop",
            f"{estimate} (95%: {lower} to {upper}); {accuracy['lost']:,} lost, {accuracy['gained']:,} gained",
        )
    if summary["agreement"] is not None:
        yield "agreement", show(summary["agreement"], "share")
    for name, errors in summary["outputs"].items():
        worst, mean = show(errors["max_absolute_error"]), show(errors["mean_absolute_error"])
        yield "output", f'"{name}": SQNR {show(errors["sqnr_db"], "dB")}, largest error {worst}, mean {mean}'
    if summary["metric"]:
        yield "metric", _value(summary["metric"])
    if summary["size"]["ratio"]:
        yield (
            "size",
            f"{show(summary['size']['candidate']['bytes'], 'bytes')}, "
            f"{show(summary['size']['ratio'], 'ratio')} the reference",
        )
    yield from _findings(summary)


def _load_test(summary: Json) -> Iterator[Row]:
    yield "valid", "yes" if summary["valid"] else f"no: {'; '.join(summary['invalid_reasons'])}"
    yield "server", summary["server"] + (", with synthetic data" if summary["synthetic"] else "")
    errors = f" ({_value(summary['errors'])})" if summary["errors"] else ""
    yield (
        "requests",
        f"{summary['completed']:,} completed, {summary['failed']:,} failed{errors}, "
        f"{summary['answers_checked']:,} answers checked",
    )
    yield "throughput", show(summary["samples_per_second"], "samples/s")
    yield "latency", ", ".join(f"{name} {show(value, 'ms')}" for name, value in summary["latency_ms"].items())
    for point in summary["sweep"]:
        load = f"rate {point['rate']:g}" if point["rate"] else f"concurrency {point['concurrency']}"
        figures = f"{show(point['samples_per_second'], 'samples/s')}, p99 {show(point['latency_ms']['p99'], 'ms')}"
        yield load, figures + ("" if point["valid"] else " (invalid)")
    if search := summary["search"]:
        yield (
            "highest rate",
            f"{show(search['highest_rate'], 'count')} a second within {show(search['p99_ms'], 'ms')}, "
            f"limited by {search['limited_by'] or 'the search'}",
        )
    if baseline := summary["baseline"]:
        yield (
            "over baseline",
            f"latency {show(baseline['latency_ratio'], 'ratio')}, "
            f"throughput {show(baseline['throughput_ratio'], 'ratio')}",
        )


def _comparison(summary: Json) -> Iterator[Row]:
    yield "smallest passing", summary["smallest_passing"] or "none"
    for model in summary["models"]:
        figures = model["figures"]
        yield (
            model["verdict"],
            f"{model['name']}: {show(figures['size_bytes'], 'bytes')}, "
            f"drop {show(figures['drop'], 'points')}, p50 {show(figures['p50_ms'], 'ms')}",
        )
