"""A verdict as JUnit XML, which CI systems show as tests: one for each check."""

from xml.etree import ElementTree

from airflow_plugin.core.documents.verdict import VerdictSummary
from airflow_plugin.core.report.text import printable, summary_rows


def verdict_junit(summary: VerdictSummary) -> bytes:
    """An inconclusive check is a failure, since the model may not ship, or is skipped where the user allows it."""
    name = f"quantgate.{summary.pipeline}" if summary.pipeline else "quantgate"
    suites = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(suites, "testsuite", name=name, errors="0")
    for check in summary.checks:
        # XML cannot hold control characters at all, so they are spelt out.
        title, detail = printable(check.title.rstrip(",")), printable(check.in_full)
        case = ElementTree.SubElement(suite, "testcase", classname=f"{name}.{printable(check.name)}", name=title)
        if check.status == "pass":
            ElementTree.SubElement(case, "system-out").text = detail
        elif summary.accepted or not check.holds_back:
            ElementTree.SubElement(case, "skipped", message=detail)
        else:
            ElementTree.SubElement(case, "failure", message=detail, type=check.status).text = detail
    for count, path in {"tests": "testcase", "failures": "*/failure", "skipped": "*/skipped"}.items():
        suite.set(count, str(len(suite.findall(path))))
    rows = summary_rows("gate", summary.without_samples().to_json())
    ElementTree.SubElement(suite, "system-out").text = "\n".join(f"{label}: {text}" for label, text in rows)
    ElementTree.indent(suites)
    return bytes(ElementTree.tostring(suites, encoding="utf-8", xml_declaration=True))
