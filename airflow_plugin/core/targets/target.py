"""The interface of a target. As it stands, it is the host: this machine's own runtimes."""

import contextlib
import weakref
from dataclasses import replace

from airflow_plugin.core.backends.format import ModelFile
from airflow_plugin.core.backends.runtime import Runtime, RuntimeOptions
from airflow_plugin.core.targets.link import Link


class Target(contextlib.AbstractContextManager["Target"]):
    """Leaving its context ends every worker that it started."""

    modes: tuple[str, ...] | None = None
    """The modes of quantisation that it can run, if not all."""
    memory_bytes = 0
    """That of a device."""

    def __init__(self) -> None:
        self.identity: dict[str, str] = {}
        self._links: weakref.WeakSet[Link] = weakref.WeakSet()

    def open(self, model: ModelFile, options: RuntimeOptions) -> Runtime:
        return model.open(options)

    def refuse_if_unfit(self, model: ModelFile, signature: str | None) -> None:
        """Given a float model, refuse it if no model that is quantised from it could run here."""

    def for_the_host(self, options: RuntimeOptions) -> RuntimeOptions:
        """Leave out the options that only the target can follow."""
        return replace(options, delegate=None, delegate_options={}, provider=None) if self.identity else options

    def _owning(self, link: Link) -> Link:
        self._links.add(link)
        return link

    def __exit__(self, *_: object) -> None:
        for link in list(self._links):
            link.close()
