"""The page for labelling. It can run no other script than its own."""

import json

from markupsafe import Markup

from airflow_plugin.core.base.values import Json
from airflow_plugin.core.report.rendering import POLICY, render, script_and_its_source

_SCRIPT, LABELLING_SOURCE = script_and_its_source("labelling")
_START_OF_THE_CONTENT = b'<script type="application/json" id="content">'


def page_for_labelling(content: Json) -> str:
    policy = f"{POLICY}; media-src data:; script-src {LABELLING_SOURCE}"
    return render("labelling", content=content, policy=policy, script=Markup(_SCRIPT))


def is_for_labelling(page: bytes) -> bool:
    return _START_OF_THE_CONTENT in page


def with_todays_script(stored_page: bytes) -> str:
    """Only its data is taken, since another release's script would not be allowed to run."""
    return page_for_labelling(json.loads(stored_page.partition(_START_OF_THE_CONTENT)[2].partition(b"</script>")[0]))
