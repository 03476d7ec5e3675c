"""What Airflow learns of this package through its provider entry point."""

from typing import Any

from airflow_plugin import __version__


def get_slim_provider_info() -> dict[str, Any]:
    """Airflow refuses a provider that gives another name than its distribution's."""
    return get_provider_info() | {"package-name": "airflow-provider-quantgate-slim"}


def get_provider_info() -> dict[str, Any]:
    from airflow_plugin.core.base.settings import SETTING_DESCRIPTIONS

    options = {
        name: {"description": text, "version_added": "0.1.0", "type": "string", "example": None, "default": ""}
        for name, text in SETTING_DESCRIPTIONS.items()
    }
    extras = {
        "protocol": ("Protocol: tensorflow_serving, or oip for Triton, KServe and MLServer", "string"),
        "tls": ("Use TLS", "boolean"),
        "ca_certificate": ("CA certificate: PEM text or a file", "string"),
        "repository": ("Folder or URL that the server watches", "string"),
    }
    connection = {
        "connection-type": "tensorflow_serving",
        "hook-class-name": "airflow_plugin.hooks.TensorFlowServingHook",
        "hook-name": "TensorFlow Serving",
        "ui-field-behaviour": {
            "hidden-fields": ["schema", "login"],
            "relabeling": {"password": "Bearer token", "port": "gRPC port"},
            "placeholders": {"port": "8500"},
        },
        "conn-fields": {
            name: {"label": label, "schema": {"type": [kind, "null"]}} for name, (label, kind) in extras.items()
        },
    }
    return {
        "package-name": "airflow-provider-quantgate",
        "name": "Quantgate",
        "description": "Tells whether a quantised model is still good enough to ship.",
        "versions": [__version__],
        "connection-types": [connection],
        "extra-links": ["airflow_plugin.links.ResultLink"],
        "config": {
            "quantgate": {"description": "Each setting can also be given as QUANTGATE_NAME.", "options": options}
        },
    }
