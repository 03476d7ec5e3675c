"""Recording what a verdict rests on, so that a later night can say what changed."""

from airflow_plugin import __version__
from airflow_plugin.core.backends.onnx.format import ONNX
from airflow_plugin.core.backends.table import format_named
from airflow_plugin.core.base.host import Host
from airflow_plugin.core.base.tools import LLAMA_CPP
from airflow_plugin.core.base.values import Json, digest_json
from airflow_plugin.core.documents.evaluation import Evaluation
from airflow_plugin.core.documents.history import Provenance
from airflow_plugin.core.documents.load_test import LoadTest
from airflow_plugin.core.documents.manifest import INSTRUCTIONS
from airflow_plugin.core.job import JobContext
from airflow_plugin.core.options.models import FRAMEWORKS, HUB_LIBRARIES
from airflow_plugin.core.stages.gate.rules.case import Case
from airflow_plugin.core.stages.gate.spec import GateSpec
from airflow_plugin.core.store.hub_models import source_of

_LIBRARIES = (
    *FRAMEWORKS,
    *HUB_LIBRARIES,
    *ONNX.rounds_by_machine_with,
    INSTRUCTIONS,
    "pillow",
    "ethos-u-vela",
    LLAMA_CPP,
)


def describe_provenance(case: Case, host: Host, context: JobContext, load_data: str | None) -> Provenance:
    """`load_data` is the digest of what the load test sent, which stands for the data where nothing was evaluated."""
    limits = case.limits.model_dump(mode="json", include=set(GateSpec.limit_names()), exclude_defaults=True)
    libraries = {"quantgate": __version__} | {
        name: context.libraries[name] for name in _LIBRARIES if name in context.libraries
    }
    provenance = Provenance(settings=limits, libraries=libraries, host=host, target=case.target)
    provenance.source, of_the_candidate = map(source_of, (context.origins.reference, context.origins.model))
    provenance.candidate_source = of_the_candidate if of_the_candidate != provenance.source else None
    if case.evaluation:
        _add_models_and_data(provenance, case.evaluation)
    elif measured := case.load_test or case.compilation:  # `candidate` stays empty, so nothing can be promoted.
        provenance.model, provenance.data = measured.model_digest, load_data
        provenance.reference = context.origins.source_digest
    if case.load_test:
        provenance.settings |= _load_settings(case.load_test)
    return provenance


def _add_models_and_data(provenance: Provenance, evaluation: Evaluation) -> None:
    provenance.data, provenance.data_note = evaluation.dataset_digest, f"{evaluation.total:,} samples"
    if (unlabelled := evaluation.unlabelled_data) and unlabelled.digest:
        provenance.data = digest_json([provenance.data, unlabelled.digest])
        provenance.data_note += f" and {unlabelled.samples:,} unlabelled ones"
    provenance.settings |= evaluation.settings | evaluation.task_settings
    if reference := evaluation.reference:
        provenance.model = reference.digest  # Unless the candidate knows its own source.
        provenance.reference = reference.source_digest or reference.digest
    if candidate := evaluation.candidate:
        provenance.model = candidate.source_digest or provenance.model
        provenance.candidate, provenance.model_format = candidate.digest, candidate.model_format
        provenance.settings |= candidate.settings
        provenance.recipe = candidate.recipe
        if "provider" in format_named(candidate.model_format).runtime_options:  # Its recording names kernels too.
            provenance.settings.pop("kernels", None)
    if calibration := evaluation.calibration:
        spans = [f"{span.min:.4g} to {span.max:.4g}" for span in calibration.ranges.values() if span.min is not None]
        provenance.calibration, provenance.calibration_is_of_the_data = calibration.digest, calibration.set_aside
        provenance.calibration_note = ", ".join([f"{calibration.count:,} samples", *spans])


def _load_settings(test: LoadTest) -> Json:
    traffic = {"concurrency": test.figures.concurrency, "rate": test.figures.rate, "protocol": test.protocol}
    in_use = {name: value for name, value in traffic.items() if value}
    return {"server": test.server, "request_batch_size": test.batch_size, **in_use}
