"""Naming an argument in advice, so that it can be pasted into a command or a DAG."""

import json
import shlex

OptionValue = str | int | float | list[str]


def option(name: str, value: OptionValue) -> str:
    """Return both spellings, as in `--mode int16` (in a DAG, `mode="int16"`)."""
    text = ",".join(value) if isinstance(value, list) else str(value)
    # The command line would take a value that starts with a dash for another option.
    flag = f"--{name.replace('_', '-')}{'=' if text.startswith('-') else ' '}{shlex.quote(text)}"
    return f"`{flag}` (in a DAG, `{name}={json.dumps(value, ensure_ascii=False)}`)"
