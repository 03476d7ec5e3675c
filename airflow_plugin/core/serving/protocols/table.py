"""Every wire protocol. An endpoint names the one that its server speaks."""

from airflow_plugin.core.base.errors import InputError, quoted
from airflow_plugin.core.serving.protocols.open_inference import OpenInferenceProtocol
from airflow_plugin.core.serving.protocols.tensorflow_serving import TensorFlowServingProtocol
from airflow_plugin.core.serving.protocols.wire_protocol import WireProtocol

PROTOCOLS: list[WireProtocol] = [TensorFlowServingProtocol(), OpenInferenceProtocol()]


def protocol_named(name: str) -> WireProtocol:
    for protocol in PROTOCOLS:
        if protocol.name == name:
            return protocol
    raise InputError(f'protocol is "{name}", but this release has {quoted(protocol.name for protocol in PROTOCOLS)}')
