"""The page for labelling. It is the only one with a script, and can run no other than its own."""

import base64
import hashlib
import json
from importlib.resources import files

from markupsafe import Markup

from airflow_plugin.core.base.values import Json
from airflow_plugin.core.report.rendering import render

_SCRIPT = files(__package__).joinpath("templates", "labelling.js").read_text(encoding="utf-8")
LABELLING_POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; img-src data:; media-src data:; "
    f"script-src 'sha256-{base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode()}'"
)
_START_OF_THE_CONTENT = b'<script type="application/json" id="content">'


def page_for_labelling(content: Json) -> str:
    return render("labelling", content=content, policy=LABELLING_POLICY, script=Markup(_SCRIPT))


def is_for_labelling(page: bytes) -> bool:
    return _START_OF_THE_CONTENT in page


def with_todays_script(stored_page: bytes) -> str:
    """Only its data is taken, since another release's script would not be allowed to run."""
    return page_for_labelling(json.loads(stored_page.partition(_START_OF_THE_CONTENT)[2].partition(b"</script>")[0]))
