"""Reusing a result on object storage without downloading anything, which a worker with an empty disk otherwise must.

A key needs the digests of the inputs, and a result is verified before it is reused. A small file under `seen/` spares
both, for as long as the storage lists the very objects that were read then. Such a file can be deleted at any time.
"""

import contextlib
from collections.abc import Sequence

from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.base.values import digest_json
from airflow_plugin.core.documents.manifest import InputOrigin, Listing, Sighting
from airflow_plugin.core.store.artifact import ARTIFACT_PATH, Artifact
from airflow_plugin.core.store.listing import list_objects
from airflow_plugin.core.store.locations import Location, RemoteLocation
from airflow_plugin.core.store.store import Store, object_versions


def listing_of(location: Location, beside: Sequence[str] = ()) -> Listing:
    assert isinstance(location, RemoteLocation)
    digest = digest_json(object_versions(list_objects(location, beside)[1]))
    return Listing(uri=location.uri, beside=list(beside), digest=digest)


class LastSighting:
    def __init__(self, store: Store, name: str) -> None:
        """`name` is a digest of all that decides the result, with the inputs' URLs in place of their content."""
        self._store, self._file = store, store.sightings / name

    def unchanged_result(self) -> tuple[Artifact, dict[str, InputOrigin]] | None:
        with contextlib.suppress(InputError):  # There is no such file, or its result was pruned.
            sighting = Sighting.parse(self._file.read() or b"", self._file)
            paths = [sighting.artifact, *(origin.artifact for origin in sighting.inputs.values() if origin.artifact)]
            artifacts = [self._store.open_path(path) for path in paths if ARTIFACT_PATH.fullmatch(path)]
            for artifact in artifacts:  # The marks come before the check, so that pruning sees them or is seen.
                self._store.mark_used(artifact)
            # A store that was copied brings along sightings of the original's objects.
            listed = {listing.uri for listing in sighting.listings}
            is_of_this_store = len(artifacts) == len(paths) and artifacts[0].uri in listed
            if is_of_this_store and all(map(self._is_as_it_was, sighting.listings)):
                return artifacts[0], sighting.inputs
        return None

    def keep(self, result: Artifact, inputs: dict[str, InputOrigin], listings_of_inputs: list[Listing]) -> None:
        listings = [*listings_of_inputs, *(listing_of(part.location) for part in (result, *result.members()))]
        with contextlib.suppress(InputError):  # The store is read-only.
            self._file.write(Sighting(artifact=str(result.path_in_store), inputs=inputs, listings=listings).to_bytes())

    def _is_as_it_was(self, listing: Listing) -> bool:
        location = self._store.locate(listing.uri)
        return isinstance(location, RemoteLocation) and listing_of(location, listing.beside) == listing
