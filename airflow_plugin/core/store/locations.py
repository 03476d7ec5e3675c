"""A path or URL, with the few operations that work on every file system."""

import contextlib
import errno
import os
import re
import shutil
import stat
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, TypeVar
from urllib.parse import urlsplit

from airflow_plugin.core.base.errors import InputError, QuantgateError, first_line

Connect = Callable[[str, str | None], Any]
"""Gives the fsspec file system for a URL's scheme and, if the URL names one, its connection id."""

ObjectInfo = dict[str, Any]
"""What object storage says of one object: its size, its tag and so on."""

_URL = re.compile(r"(?P<scheme>[A-Za-z][A-Za-z0-9+.-]+)://(?:(?P<connection>[^/@]*)@)?(?P<path>.*)", re.DOTALL)
_AZURE_URL = re.compile(r"[^/]+//[^/@]+@(?P<account>\w+)\.(dfs|blob)\.core\.windows\.net(/.*)?", re.DOTALL)
"""What stands before its @ is a container, and not a connection."""

_Item = TypeVar("_Item")
_Content = TypeVar("_Content")
_PARALLEL_READS, _STREAMED_BYTES = 16, 4 << 20
_NO_LINK = (errno.EPERM, errno.EACCES, errno.EOPNOTSUPP, errno.ENOSYS, errno.EXDEV, errno.EMLINK, errno.EINVAL)
_PASSING_DENIALS = ("ExpiredToken", "TokenRefreshRequired", "RequestExpired")
_LOST_RACES = ("ConditionalRequestConflict", "PreconditionFailed")
"""S3's answers, 409 and 412, to a write that must be the first."""


def _service_code(error: BaseException) -> str | None:
    """Return the code in S3's answer, which s3fs keeps only in the cause of its own error."""
    response = getattr(error.__cause__, "response", None)
    return response.get("Error", {}).get("Code") if isinstance(response, dict) else None


def _is_denial(error: Exception) -> bool:
    """Only s3fs raises PermissionError. adlfs passes Azure's own error on, and gcsfs words a plain OSError."""
    is_from_gcs = isinstance(error, OSError) and str(error).startswith("Forbidden")
    return isinstance(error, PermissionError) or is_from_gcs or getattr(error, "status_code", None) == 403


def connect_by_environment(scheme: str, connection: str | None) -> Any:
    """Open a file system with the credentials in its own variables and files, as the command does."""
    import fsspec

    try:
        return fsspec.filesystem(scheme)
    except (ImportError, ValueError) as error:
        raise InputError(f"cannot open {scheme}:// URLs: {first_line(error)}") from None


def is_url(text: str) -> bool:
    return bool(_URL.fullmatch(text)) and not text.startswith("file://")


def locate(text: str, connect: Connect = connect_by_environment) -> "Location":
    """Turn a user's path or URL into a location."""
    if "\0" in text:
        raise InputError("a path cannot contain a NUL character")
    match = _URL.fullmatch(text)
    if not match or match["scheme"] == "file":
        return Location(os.path.abspath(os.path.expanduser(text.removeprefix("file://"))))
    # URLs end up in manifests, logs and reports, so one that could hold a secret is refused unrepeated.
    if ":" in (match["connection"] or "") or "=" in urlsplit(text).query:
        raise InputError(f"a {match['scheme']}:// URL holds a password or a query; use a connection instead")
    azure = _AZURE_URL.fullmatch(text)
    filesystem = connect(match["scheme"], None if azure else match["connection"])
    # adlfs passes over a URL's account, and would open the container of that name in the credentials' own.
    if azure and (account := filesystem.service_client.account_name) != azure["account"]:
        raise InputError(f'{text} is in the account "{azure["account"]}", but the credentials are for "{account}"')
    return RemoteLocation(text.rstrip("/"), filesystem)


def read_each(read: Callable[[_Item], _Content], items: Sequence[_Item], place: "Location") -> list[_Content]:
    """In object storage each read waits for the network, so several wait at once."""
    if place.local or len(items) < 2:
        return list(map(read, items))
    with ThreadPoolExecutor(_PARALLEL_READS) as pool:
        return list(pool.map(read, items))


def make_folder(path: Path) -> None:
    """Make the folder and its parents. It never raises FileExistsError, which callers take for a lost race."""
    try:
        path.mkdir(parents=True, exist_ok=True)
    except FileExistsError as error:
        raise FileNotFoundError(errno.ENOENT, "a broken link or a file is in the way", error.filename) from None


def link_or_copy(source: Path, target: Path) -> None:
    """SMB and FUSE mounts have no hard links, and Linux lets no one link to a file that only another may write to."""
    try:
        os.link(source, target)
    except OSError as error:
        if error.errno not in _NO_LINK:
            raise
        Location(str(target)).write(source.read_bytes())


def _put_first(source: Path, target: Path) -> None:
    """Give the target the source's content at once, or raise FileExistsError if another writer was first."""
    try:
        return os.link(source, target)
    except OSError as error:
        if error.errno not in _NO_LINK:
            raise
    if target.exists():
        raise FileExistsError(errno.EEXIST, "it is there already", str(target))
    # No folder can be renamed onto one that holds a file. The winner's stays, so anyone can finish its work.
    own, claim = source.with_name(f".{uuid.uuid4().hex}.partial"), target.with_name(f".{target.name}.first")
    own.mkdir()
    try:
        source.rename(own / source.stem)
        own.rename(claim)
    except OSError:
        shutil.rmtree(own, ignore_errors=True)
        if not claim.is_dir():
            raise
    (first,) = claim.glob(".*")
    Location(str(target)).write(first.read_bytes())
    if first.name != source.stem:
        raise FileExistsError(errno.EEXIST, "another run wrote it", str(target))


@dataclass(frozen=True)
class Location:
    """A place on this machine's file system."""

    uri: str

    def __str__(self) -> str:
        return self.uri

    def __truediv__(self, name: str) -> Self:
        return replace(self, uri=f"{self.uri.rstrip('/')}/{name}")

    @property
    def parent(self) -> Self:
        return replace(self, uri=self.uri.rpartition("/")[0] or "/")

    @property
    def name(self) -> str:
        return self.uri.rpartition("/")[2]

    @property
    def local(self) -> Path | None:
        """The place as a path, or None if it is in object storage."""
        return Path(self.uri)

    def read(self) -> bytes | None:
        """Return the file's bytes, or None if there is no such file."""
        try:
            return Path(self.uri).read_bytes()
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None

    def stream(self) -> Iterator[bytes]:
        """Yield the file in pieces, or raise FileNotFoundError."""
        with open(self.uri, "rb") as file:
            yield from iter(lambda: file.read(_STREAMED_BYTES), b"")

    def write(self, content: bytes, *, exclusive: bool = False) -> None:
        """Write the whole file or nothing. With `exclusive`, raise FileExistsError if it is there."""
        target = Path(self.uri)
        make_folder(target.parent)
        partial = target.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            (_put_first if exclusive else os.replace)(partial, target)
        finally:
            partial.unlink(missing_ok=True)

    def children(self) -> list[str]:
        """Return the sorted names of the visible entries directly inside, or none if this is no folder."""
        try:
            return sorted(name for name in os.listdir(self.uri) if not name.startswith("."))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def _statuses(self) -> Iterator[os.stat_result]:
        """Yield that of everything here or below. Another process may be removing it meanwhile."""
        below = (f"{parent}/{name}" for parent, folders, files in os.walk(self.uri) for name in (*folders, *files))
        for path in (self.uri, *below):
            with contextlib.suppress(FileNotFoundError):
                yield os.lstat(path)

    def modified(self) -> float | None:
        """Return when anything here or below last changed, or None if nothing is here."""
        return max((status.st_mtime for status in self._statuses()), default=None)

    def size(self) -> int:
        """Return the bytes of the file, or of all the files below."""
        return sum(status.st_size for status in self._statuses() if not stat.S_ISDIR(status.st_mode))

    def upload(self, source: Path) -> None:
        Path(self.uri).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, self.uri)

    def remove(self) -> None:
        """Remove the file or the whole folder, if it is there."""
        while os.path.lexists(self.uri):
            with contextlib.suppress(FileNotFoundError):  # Another process is removing a part of it too.
                (shutil.rmtree if os.path.isdir(self.uri) else os.unlink)(self.uri)

    def remove_if_empty(self) -> None:
        if self.local:
            with contextlib.suppress(OSError):
                self.local.rmdir()

    def remove_empty_folders(self) -> None:
        """Remove each folder here or below that holds no file, and the parent too. Object storage has none."""
        folders = [folder for folder, _, _ in os.walk(self.uri, topdown=False)]
        for folder in [*folders, self.parent.uri] if self.local else ():
            with contextlib.suppress(OSError):
                os.rmdir(folder)


@dataclass(frozen=True)
class RemoteLocation(Location):
    """A place in object storage."""

    filesystem: Any = field(compare=False, repr=False)

    @property
    def local(self) -> None:
        return None

    @property
    def key(self) -> str:
        """The path as the file system wants it."""
        match = _URL.fullmatch(self.uri)
        assert match
        url = self.uri if _AZURE_URL.fullmatch(self.uri) else f"{match['scheme']}://{match['path']}"
        return str(self.filesystem._strip_protocol(url))

    @contextlib.contextmanager
    def _reaching(self) -> Iterator[None]:
        """Wrap one request to the storage, so that it sees current content and its failures are worded."""
        self.filesystem.invalidate_cache()  # Other workers write here too.
        try:
            yield
        except (FileNotFoundError, FileExistsError):
            raise
        except Exception as error:
            if not _is_denial(error):
                raise QuantgateError(f"cannot reach {self}: {first_line(error)}") from None
            if _service_code(error) in _PASSING_DENIALS:  # A retry fetches new credentials.
                raise QuantgateError(f"the credentials for {self} have expired: {first_line(error)}") from None
            raise InputError(f"access to {self} is denied: {first_line(error)}; check the credentials") from None

    def read(self) -> bytes | None:
        with contextlib.suppress(FileNotFoundError), self._reaching():
            return bytes(self.filesystem.cat_file(self.key))
        return None

    def stream(self) -> Iterator[bytes]:
        with self._reaching(), self.filesystem.open(self.key, "rb", cache_type="none") as file:
            yield from iter(lambda: file.read(_STREAMED_BYTES), b"")

    def write(self, content: bytes, *, exclusive: bool = False) -> None:
        with self._reaching():
            try:
                self.filesystem.pipe_file(self.key, content, mode="create" if exclusive else "overwrite")
            except OSError as error:
                if exclusive and _service_code(error) in _LOST_RACES:
                    raise FileExistsError(errno.EEXIST, "another run is writing it", self.uri) from None
                raise

    def children(self) -> list[str]:
        with contextlib.suppress(FileNotFoundError), self._reaching():
            paths = {path.rstrip("/") for path in self.filesystem.ls(self.key, detail=False)} - {self.key}
            names = (path.rpartition("/")[2] for path in paths)
            return sorted(name for name in names if not name.startswith("."))
        return []

    def files(self) -> dict[str, ObjectInfo]:
        """Return every object here or below, by relative name. A lone file has the empty name."""
        with contextlib.suppress(FileNotFoundError), self._reaching():
            objects = self.filesystem.find(self.key, detail=True)
            if isinstance(objects, list):  # For a lone file, adlfs gives only its name.
                objects = {path: self.filesystem.info(path) for path in objects}
            return {path[len(self.key) + 1 :]: info for path, info in objects.items() if not path.endswith("/")}
        return {}

    def modified(self) -> float | None:
        with contextlib.suppress(FileNotFoundError), self._reaching():
            times = [
                (info.get("LastModified") or self.filesystem.modified(info["name"])).timestamp()
                for info in self.files().values()
            ]
            return max(times, default=None)
        return None

    def size(self) -> int:
        return sum(info.get("size") or 0 for info in self.files().values())

    def upload(self, source: Path) -> None:
        with self._reaching():
            self.filesystem.put_file(str(source), self.key)

    def download(self, target: Path) -> None:
        with self._reaching():
            self.filesystem.get_file(self.key, str(target))

    def remove(self) -> None:
        for info in self.files().values():
            with contextlib.suppress(FileNotFoundError), self._reaching():
                self.filesystem.rm_file(info["name"])
