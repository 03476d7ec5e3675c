"""The text of a file that a user saved, in whichever of the usual encodings."""

import math
import re

from airflow_plugin.core.base.errors import InputError

_ENCODINGS = ["utf_8", "utf_16", "cp1252", "latin_1"]


def decode_text(content: bytes, path: object) -> str:
    from charset_normalizer import from_bytes  # Every command imports this file, and few read text.

    # A few names are too little to guess a language from, so the guessing is turned off: one byte is judged, and any
    # result will do. That leaves the first of the encodings in which the whole file is valid.
    matches = from_bytes(
        content,
        cp_isolation=_ENCODINGS,
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        preemptive_behaviour=False,
    )
    text = str(matches.best())
    if "\0" in text:
        raise InputError(f"{path} is not a text file; save it as CSV or plain text, in UTF-8")
    # Joined files have a byte order mark in the middle, and DOS tools end a file with Ctrl-Z.
    return re.sub(r"\r\n?", "\n", text.replace("\ufeff", "").rstrip("\x1a"))
