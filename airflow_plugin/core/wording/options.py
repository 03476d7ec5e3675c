"""Naming an argument in advice, so that it can be pasted into a command, a DAG or a DAG's form."""

import json
import shlex


def option(name: str, value: str | float) -> str:
    """Return both spellings, as in `--mode int16` (in a DAG, `mode="int16"`)."""
    # The command line could take a value that starts with a dash for another option.
    separator = "=" if str(value).startswith("-") else " "
    flag = f"--{name.replace('_', '-')}{separator}{shlex.quote(str(value))}"
    return f"`{flag}` (in a DAG, `{name}={json.dumps(value, ensure_ascii=False)}`)"


def switch(name: str) -> str:
    """Return both spellings of an argument that is only on or off."""
    return f"`--{name.replace('_', '-')}` (in a DAG, `{name}=True`)"
