"""A real Airflow for tests, and its REST API."""

import json
import re
import shutil
import sys
import time
from pathlib import Path
from urllib.parse import quote

import httpx

from airflow_plugin.demo.examples import copy_example_dags
from airflow_plugin.demo.local_airflow import LocalAirflow
from tests.support.documents import ROOT
from tests.support.running import Quantgate, wait_for


def _never_scheduled(dag_source):
    return dag_source.replace("start_date=datetime(2026,", "start_date=datetime(2999,")


class Site:
    def __init__(self, folder, **settings):
        self.quantgate, self.data = Quantgate(folder), folder / "data"
        self.data.mkdir(exist_ok=True)
        environment = {
            "QUANTGATE_HOME": str(folder),
            "PYTHONPATH": str(ROOT),
            "AIRFLOW__CORE__AUTH_MANAGER": "tests.support.auth.OneDagAuthManager",
            "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS": "admin:admin,guest:viewer",
            "AIRFLOW__CORE__PARALLELISM": "3",
            "AIRFLOW__DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": "3000",
            "AIRFLOW__WORKERS__MIN_HEARTBEAT_INTERVAL": "2",
        }
        self.airflow = LocalAirflow(folder / "airflow", environment | settings)
        copy_example_dags(self.airflow.dags, replace=True)
        for path in self.airflow.dags.glob("*.py"):
            source = path.read_text().replace("seconds=30", "seconds=1")  # The delay before a retry.
            source = re.sub(r'"hf://.*"', '"tiny.gguf"', source)
            if path.stem != "nightly_tflite":  # Unpausing the others would start a scheduled run that no test reads.
                source = _never_scheduled(source)
            path.write_text(source)
        shutil.copy(Path(__file__).with_name("trial_dags.py"), self.airflow.dags)

    def add_copy_of_nightly(self, dag_id, folder="demo", is_scheduled=True):
        """The copy has a history of its own, and its defaults name the files in that folder."""
        source = (self.airflow.dags / "nightly_tflite.py").read_text()
        copy = source.replace('"nightly_tflite"', f'"{dag_id}"').replace('"demo/', f'"{folder}/')
        copy = re.sub(r'.*"shards": Param.*\n', "", copy)  # Other tests have shards, which take four more tasks.
        (self.airflow.dags / f"{dag_id}.py").write_text(copy if is_scheduled else _never_scheduled(copy))

    def add_demo(self, digits):
        (self.data / "demo").mkdir(exist_ok=True)
        for path in (digits.keras, digits.data, digits.pool):
            shutil.copy(path, self.data / "demo")

    def client(self, user=None):
        client = httpx.Client(base_url=self.airflow.url, trust_env=False, timeout=120)
        if user:
            login = client.post("/auth/token", json={"username": user, "password": self.airflow.password(user)})
            client.headers["Authorization"] = f"Bearer {login.json()['access_token']}"
        return client

    def logged_in(self, browser, user, path):
        page = browser.new_page(viewport={"width": 1500, "height": 1000})
        page.set_default_timeout(90_000)
        page.goto(f"{self.airflow.url}/{path}")
        page.fill("input[name=username]", user)
        page.fill("input[name=password]", self.airflow.password(user))
        page.click("button[type=submit]")
        return page

    def api(self, path, body=None, method=None, **query):
        self.airflow.check_running()
        if not hasattr(self, "_admin"):
            self._admin = self.client("admin")
        method = method or ("POST" if body else "GET")
        for _ in range(20):
            reply = self._admin.request(method, f"/api/v2/{path}", json=body, params=query)
            # SQLite refuses a write that meets the scheduler's. The request is rolled back, so it can be sent again.
            if reply.status_code != 500 or "Database error" not in reply.text:
                break
            time.sleep(0.5)
        assert reply.is_success, reply.text
        return reply.json()

    def unpause(self, dag_id):
        def parsed():
            assert not (errors := self.api("importErrors")["import_errors"]), errors
            return dag_id in [dag["dag_id"] for dag in self.api("dags", dag_id_pattern=dag_id)["dags"]]

        wait_for(parsed, 180, 1)
        self.api(f"dags/{dag_id}", {"is_paused": False}, "PATCH")

    def trigger(self, dag_id, **conf):
        """A run with no logical date."""
        self.unpause(dag_id)
        return Run(self, self.api(f"dags/{dag_id}/dagRuns", {"logical_date": None, "conf": conf}))

    def runs(self, dag_id, **query):
        return [
            Run(self, run) for run in self.api(f"dags/{dag_id}/dagRuns", order_by="logical_date", **query)["dag_runs"]
        ]


class Run:
    def __init__(self, site, run):
        self.site, self.dag_id, self.run_id = site, run["dag_id"], run["dag_run_id"]
        self.path = f"dags/{self.dag_id}/dagRuns/{quote(self.run_id, safe='')}"

    def wait(self, seconds=600):
        return wait_for(
            lambda: {"success": "success", "failed": "failed"}.get(self.site.api(self.path)["state"]), seconds, 1
        )

    def succeeds(self):
        if self.wait() != "success":
            for (task_id, _), task in self.tasks().items():
                print(
                    task_id,
                    task["state"],
                    self.log(task_id)[-3000:] if task["state"] == "failed" else "",
                    file=sys.stderr,
                )
            return False
        return True

    def tasks(self):
        return {
            (task["task_id"], task["map_index"]): task
            for task in self.site.api(f"{self.path}/taskInstances", limit=100)["task_instances"]
        }

    def task(self, task_id, map_index=-1):
        return self.tasks()[task_id, map_index]

    def xcom(self, task_id, key="summary", map_index=-1):
        value = self.site.api(f"{self.path}/taskInstances/{task_id}/xcomEntries/{key}", map_index=map_index)["value"]
        return json.loads(value) if isinstance(value, str) and value[:1] in '{"' else value

    def log(self, task_id):
        folder = (
            self.site.airflow.home / "logs" / f"dag_id={self.dag_id}" / f"run_id={self.run_id}" / f"task_id={task_id}"
        )
        return "".join(path.read_text() for path in sorted(folder.rglob("*.log")))

    def recomputed(self):
        """The commands of the tasks that made a new artifact."""
        from airflow_plugin.core.history.dag_results import DagResults

        records = DagResults(self.site.quantgate.store, self.dag_id).run(self.run_id)
        return sorted(record.command for record in records if record.artifact and not record.reused)
