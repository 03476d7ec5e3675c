"""The pages of one run, from what its tasks recorded in the store and from the states that Airflow gives them."""

from collections.abc import Callable
from dataclasses import replace

from markupsafe import escape

from airflow_plugin.core.base.values import digest_json
from airflow_plugin.core.documents.history import AirflowTaskResult
from airflow_plugin.core.documents.labels import LIST_FILE, PAGE_FILE
from airflow_plugin.core.history.states import NightState
from airflow_plugin.core.report.labelling import LABELLING_SOURCE, with_todays_script
from airflow_plugin.core.report.rendering import render_part
from airflow_plugin.core.report.text import summary_rows
from airflow_plugin.core.store.artifact import ARTIFACT_PATH
from airflow_plugin.web.downloads import Downloads
from airflow_plugin.web.frame import Failure, NoSuchPageError, Page, PageLink, framed, message_page
from airflow_plugin.web.reports import PRUNED, downloads_of, open_report, report_page, state_of
from airflow_plugin.web.site import REPORTING_OPERATORS, DagSite, TaskState

_REPORTING_COMMANDS = ("gate", "compare")
_PROMOTING_OPERATOR = "PromoteModelOperator"
_FINISHED = ("success", "failed", "skipped", "upstream_failed", "removed")
_STATES_WITH_A_RESULT = ("success", "failed", "running", "up_for_retry")
_NOTHING_TO_LABEL = "Nothing to label", "This run has no such list or page, or it was pruned."
_WHY_NO_RESULT = {
    "skipped": "The task was skipped, so it has none.",
    "upstream_failed": "The task did not run, since one before it failed.",
    "success": "It was pruned.",
    "failed": "The task failed before it stored one.",
}
_Task = AirflowTaskResult | TaskState


def _key(task: _Task) -> tuple[str, int]:
    return task.task_id, task.map_index


def state_of_the_run(site: DagSite, run_id: str) -> str:
    """Return a text that changes whenever the run's pages may."""
    if site.airflow is None:
        return ""
    run = site.airflow.run(run_id)
    return digest_json([run and run.state, site.airflow.tasks(run_id)])


class RunPages:
    def __init__(self, site: DagSite, run_id: str) -> None:
        self._site, self._run_id = site, run_id
        self._state = state_of_the_run(site, run_id)  # It is taken first, so that no later change is missed.
        self._run = site.airflow.run(run_id) if site.airflow else None
        self._tasks = {_key(task): task for task in site.airflow.tasks(run_id)} if site.airflow else {}
        self._results = {_key(result): result for result in site.results.run(run_id) if self._is_current(result)}

    def _is_current(self, result: AirflowTaskResult) -> bool:
        """Tell whether the result is of the task's latest try. Of a run that Airflow has forgotten, every result is."""
        task = self._tasks.get(_key(result))
        if task is None:
            return not self._tasks
        return task.state in _STATES_WITH_A_RESULT and result.try_number in (None, task.try_number)

    def framed(self, make_page: Callable[[], Page], date: str | None = None, follows_the_run: bool = True) -> Page:
        try:
            page = make_page()
        except NoSuchPageError as error:
            page = message_page(error.args[0], error.args[1], status=404)
        links, address = self._site.links(self._run_id), self._site.run_link(self._run_id)
        if self._evaluation_with_labels_to_give():
            links += [
                PageLink("Label the disagreements", f"{address}/to-label"),
                PageLink("Their list, as a .csv", f"{address}/to-label.csv"),
            ]
        watched = (f"{address}/state", self._state) if follows_the_run and self._tasks else ("", "")
        return framed(page, links, date or (self._run and self._run.date) or None, watched)

    def report(self) -> Page:
        """Show the run's comparison or verdict, unless one of them is still to come, or a failure has kept it away."""
        results = [
            result for result in self._results.values() if not result.error and not self._was_failed_by_hand(result)
        ]
        comparisons = [result for result in results if result.command == "compare"]
        reports = comparisons or [result for result in results if result.command == "gate"]
        links = [
            (self._name_of(result), self._site.task_link(self._run_id, *_key(result))) for result in reports or results
        ]
        failures, unfinished = self._failures(), [task for task in self._tasks.values() if task.state not in _FINISHED]
        is_whole = all(
            _key(task) in map(_key, reports) or task.state == "skipped"
            for task in self._tasks.values()
            if task.operator in REPORTING_OPERATORS and (not comparisons or task.operator == REPORTING_OPERATORS[1])
        )
        # A sweep that goes on to gate and promote its winner ends with that verdict.
        last_gates = [result for result in results if result.command == "gate" and result.map_index < 0]
        if len(reports) == 1 and is_whole:
            page = self._report_of(reports[0], last_gates[0] if comparisons and len(last_gates) == 1 else None)
            is_failed_by_hand = (
                self._run
                and self._run.state == "failed"
                and all(task.state != "failed" for task in self._tasks.values())
            )
            if failures or is_failed_by_hand:
                title = f"The run failed in {failures[0].task}" if failures else "The run was marked as failed"
                page = page.with_text_after("<body><main>", render_part("additions", "notice", title, failures))
            return page
        if failures:
            text = "The reports below cover only a part of this run." if reports else "It gave no verdict."
            return message_page(f"The run failed in {failures[0].task}", text, links=links, failures=failures)
        if any(task.operator in REPORTING_OPERATORS or not reports for task in unfinished):
            running = ", ".join(self._name_of(task) for task in unfinished if task.state == "running")
            text = f"It is at {running}." if running else "Its next task is waiting to start."
            return message_page("The run is in progress", f"{text} This page follows it.", links=links)
        if reports:
            return message_page("Reports", "This run has several.", links=links)
        if any(task.operator in REPORTING_OPERATORS and task.state == "success" for task in self._tasks.values()):
            raise NoSuchPageError(*PRUNED)
        return message_page("No report", "No quality gate has finished in this run.", links=links, status=404)

    def task(self, task_id: str, map_index: int) -> Page:
        result, task = self._results.get((task_id, map_index)), self._tasks.get((task_id, map_index))
        if result is None:
            raise NoSuchPageError(
                "No result", _WHY_NO_RESULT.get(str(task and task.state), "This try has stored none yet.")
            )
        if result.error or self._was_failed_by_hand(result):
            failure = self._failure_of(task or result)
            return message_page(f"{failure.task} failed", "It has no result.", failures=[failure])
        if result.command in _REPORTING_COMMANDS:
            return self._report_of(result)
        rows = summary_rows(result.command, result.summary)
        rows += [("note", note) for note in result.summary.get("notes", [])]
        if result.artifact:
            rows.append(("artifact", (self._site.store.root / result.artifact).uri))
        reuse = ", and reused an earlier result" * result.reused
        return message_page(self._name_of(result), f"This task ran the stage “{result.command}”{reuse}.", rows)

    def downloads(self, task_id: str, map_index: int) -> Downloads:
        result = self._results.get((task_id, map_index))
        if result is None or result.command not in _REPORTING_COMMANDS:
            raise NoSuchPageError("No such file", "This task has no verdict, or it was pruned.")
        report = open_report(self._site, result.artifact)
        return downloads_of(self._site, report, state_of(self._site, report))

    def labelling_page(self) -> Page:
        if self._site.store.settings.show_samples == "nowhere":
            raise NoSuchPageError(*_NOTHING_TO_LABEL)
        return Page(with_todays_script(self.file_to_label(PAGE_FILE)), other_script=LABELLING_SOURCE)

    def file_to_label(self, name: str = LIST_FILE) -> bytes:
        evaluation = self._evaluation_with_labels_to_give()
        if not (content := evaluation and (self._site.store.root / evaluation / name).read()):
            raise NoSuchPageError(*_NOTHING_TO_LABEL)
        return content

    def publication(self, state: NightState | None, is_accepted: bool) -> str | None:
        """Say what became of a model that passed. The report of any other says so itself."""
        if not is_accepted or (state and state.publication):
            return state.publication if state else None
        index = state.night.task[1] if state and state.night.task else -1
        tasks = [
            task for task in self._tasks.values() if task.operator == _PROMOTING_OPERATOR and task.map_index == index
        ]
        results = [each for each in self._results.values() if each.command == "promote" and each.map_index == index]
        if len(tasks) > 1 or len(results) > 1:  # Nothing tells which of them is this verdict's.
            return "It is not among this pipeline's versions."
        for result in results:
            if result.error:
                return f"Not published, since the promotion failed: {result.error}"
            if result.summary["published"]:
                return f"Published as version {result.summary['version']} of {result.summary['pipeline']}."
            return f"Not published: {result.summary['reason']}."
        if tasks and tasks[0].state not in _FINISHED:
            return "Not published yet: the task that promotes it has not finished."
        if tasks and tasks[0].state != "success":
            return f"Not published: the task that promotes it ended as {str(tasks[0].state).replace('_', ' ')}."
        return "Not published." if tasks or not self._tasks else "Not published: no task of this run promotes it."

    def _report_of(self, result: AirflowTaskResult, of_the_winner: AirflowTaskResult | None = None) -> Page:
        site, report = self._site, open_report(self._site, result.artifact)
        state = state_of(site, report)
        publication = self.publication(state, bool(result.summary.get("accepted")))
        if of_the_winner:
            own = state_of(site, open_report(site, of_the_winner.artifact))
            publication = (
                self.publication(own, of_the_winner.summary["accepted"])
                or f"Not published: {of_the_winner.summary['reason']}"
            )
        address = site.task_link(self._run_id, *_key(result))
        html = (page := report_page(site, downloads_of(site, report, state), address, publication)).html
        for gate in (gate for gate in self._results.values() if gate.command == "gate" and gate.artifact):
            link = escape(site.task_link(self._run_id, *_key(gate)))
            html = html.replace(f'<a data-verdict="{str(gate.artifact).rpartition("/")[2]}"', f'<a href="{link}"')
        return replace(page, html=html)

    def _was_failed_by_hand(self, result: AirflowTaskResult) -> bool:
        task = self._tasks.get(_key(result))
        return bool(task and task.state == "failed" and result.command == "gate" and result.summary.get("accepted"))

    def _failures(self) -> list[Failure]:
        """A gate that failed its model has a report instead."""

        def has_a_report(task: TaskState) -> bool:
            result = self._results.get(_key(task))
            return bool(
                result
                and result.command in _REPORTING_COMMANDS
                and not (result.error or self._was_failed_by_hand(result))
            )

        return [
            self._failure_of(task) for task in self._tasks.values() if task.state == "failed" and not has_a_report(task)
        ]

    def _failure_of(self, task: _Task) -> Failure:
        message = "It stored no message."
        if result := self._results.get(_key(task)):
            found_nothing = result.summary.get("within_budget") is False  # It is a repair.
            message = result.error or (result.summary["reason"] if found_nothing else "It had finished its work.")
        return Failure(self._name_of(task), message, self._site.log_link(self._run_id, *_key(task)))

    def _name_of(self, task: _Task) -> str:
        """Airflow names a mapped task only once it has run, so any task of its group may tell the name."""
        if task.map_index < 0:
            return task.task_id
        group = task.task_id.partition(".")[0]
        names = (
            other.map_name
            for other in self._tasks.values()
            if (other.task_id.partition(".")[0], other.map_index) == (group, task.map_index)
        )
        return f"{task.task_id} [{next(filter(None, names), task.map_index)}]"

    def _evaluation_with_labels_to_give(self) -> str | None:
        results = (result for result in self._results.values() if result.command == "evaluate")
        paths = (result.artifact or "" for result in results if result.summary.get("to_label"))
        return next(filter(ARTIFACT_PATH.fullmatch, paths), None)
