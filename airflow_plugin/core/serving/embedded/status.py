"""A server's refusal, as it goes over the wire."""

import grpc

_LONGEST_TEXT = 1024


class StatusError(Exception):
    def __init__(self, code: grpc.StatusCode, text: str) -> None:
        super().__init__(text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}...TRUNCATED")
        self.code = code


def invalid_argument(text: str) -> StatusError:
    return StatusError(grpc.StatusCode.INVALID_ARGUMENT, text)
