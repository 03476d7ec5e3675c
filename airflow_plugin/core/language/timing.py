"""How many tokens a second two language models read and write, measured in turns."""

import contextlib
import statistics
import time

from airflow_plugin.core.backends.format import ModelFile
from airflow_plugin.core.documents.speed import Speed, TokenRates
from airflow_plugin.core.job import Job
from airflow_plugin.core.language.differences import TRIAL_TEXTS
from airflow_plugin.core.language.models import STEP_TOKENS, open_language_model, original_tokenizer

_READ_TOKENS, _WRITTEN_TOKENS, _ROUNDS = 96, 12, 3


def time_language_models(model: ModelFile, baseline: ModelFile, threads: int, job: Job) -> Speed:
    """The text hardly matters, so it is one of Quantgate's own."""
    with contextlib.ExitStack() as stack:
        sides = [stack.enter_context(open_language_model(file, job, threads)) for file in (model, baseline)]
        tokenizer = original_tokenizer(baseline, sides[1])
        length = min(_READ_TOKENS, (tokenizer.context_length or STEP_TOKENS) - _WRITTEN_TOKENS)
        prompt = (tokenizer.encode(" ".join(TRIAL_TEXTS)) * _READ_TOKENS)[:length]
        seconds: list[tuple[list[float], list[float]]] = [([], []) for _ in sides]
        for side in sides:
            side.prepare(STEP_TOKENS)
        for _ in range(_ROUNDS):
            for side, (reading, writing) in zip(sides, seconds, strict=True):
                tokens = side.write(prompt)
                for times in (reading, *[writing] * _WRITTEN_TOKENS):
                    start = time.perf_counter()
                    next(tokens)
                    times.append(time.perf_counter() - start)
    own, others = (
        TokenRates(reading=length / statistics.median(reading), writing=1 / statistics.median(writing))
        for reading, writing in seconds
    )
    return Speed(
        model_digest=model.digest(),
        milliseconds=1000 / own.writing,
        baseline_milliseconds=1000 / others.writing,
        latency_ratio=others.writing / own.writing,
        pairs=_ROUNDS * _WRITTEN_TOKENS,
        batch_size=1,
        threads=threads,
        tokens_per_second=own,
        baseline_tokens_per_second=others,
    )
