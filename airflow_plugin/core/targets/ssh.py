"""A Linux device that SSH reaches. The model and the samples stream to a worker there, which keeps them in memory."""

import asyncio
import contextlib
import shlex
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

import asyncssh

from airflow_plugin.core.backends.format import ModelFile
from airflow_plugin.core.backends.runtime import RuntimeOptions
from airflow_plugin.core.base.errors import InputError, QuantgateError, first_line
from airflow_plugin.core.documents.endpoint import SshLogin
from airflow_plugin.core.documents.target import TargetFacts
from airflow_plugin.core.options.models import TargetSpec
from airflow_plugin.core.targets.link import PYTHON_ARGUMENTS, Link, Pipes
from airflow_plugin.core.targets.runtime import TargetRuntime
from airflow_plugin.core.targets.target import Target

_Result = TypeVar("_Result")
SILENCE_SECONDS = 60.0
"""Either end gives the other up after hearing nothing for this long."""
_SIGNS_OF_LIFE = 4
"""How many each end sends in that time."""
_WINDOW_BYTES = 16 << 20
_CIPHERS = "^aes128-gcm@openssh.com"
"""It comes first, since the library's own favourite takes several times as long in Python."""


class SshDevice(Target):
    def __init__(self, spec: TargetSpec, login: SshLogin | None) -> None:
        """`login` is the content of the Airflow connection that `spec` names, if it names one."""
        super().__init__()
        self._name = str(spec.target)
        self._login = login or SshLogin.from_url(self._name)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._connection: asyncssh.SSHClientConnection | None = None
        try:
            self._connection = self.wait_for(self._connect())
            self._idle_worker: Link | None = None
            link = self._worker()
            found, _ = link.ask("identify", delegate=spec.delegate)
        except BaseException:
            self.__exit__()
            raise
        self._idle_worker = None if spec.delegate else link  # One that has loaded a library may hold its device.
        host_key = self._connection.get_server_host_key()
        self.identity = found["identity"] | {"host key": host_key.get_fingerprint() if host_key else "unknown"}
        self.memory_bytes = found["memory_bytes"]

    def wait_for(self, work: Coroutine[Any, Any, _Result]) -> _Result:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _connect(self) -> asyncssh.SSHClientConnection:
        login, name = self._login, self._name
        try:
            return await asyncssh.connect(login.host, login.port or (), options=_options_for(login))
        except asyncssh.HostKeyNotVerifiable:
            raise InputError(
                f"the host key of {name} is unknown or has changed, so nothing was sent. Check it, and keep it in "
                "~/.ssh/known_hosts by logging in once with ssh, or in the connection's extra host_key"
            ) from None
        except asyncssh.PermissionDenied:
            raise InputError(f"{name} refuses the login; check the user, and the key or the password") from None
        except (OSError, asyncssh.Error) as error:
            raise QuantgateError(f"cannot reach {name}: {first_line(error)}") from None

    def _worker(self) -> Link:
        link, self._idle_worker = self._idle_worker, None
        return link or self._owning(Link(_SshPipes(self, self.wait_for(self._start_python())), self._name))

    async def _start_python(self) -> asyncssh.SSHClientProcess[bytes]:
        assert self._connection
        command = shlex.join([self._login.python, *PYTHON_ARGUMENTS, str(SILENCE_SECONDS)])
        try:
            return await self._connection.create_process(
                command, encoding=None, request_pty=False, window=_WINDOW_BYTES
            )
        except (OSError, asyncssh.Error) as error:
            raise QuantgateError(f"cannot start Python on {self._name}: {first_line(error)}") from None

    def open(self, model: ModelFile, options: RuntimeOptions) -> TargetRuntime:
        self.refuse_if_unfit(model, options.signature)
        model.refuse_other_formats_options(options)
        on_host = model.open(self.for_the_host(options))
        facts = TargetFacts(name=self._name, identity=self.identity)
        return TargetRuntime(on_host, on_host.for_a_worker(options), self._worker, facts)

    def refuse_if_unfit(self, model: ModelFile, signature: str | None) -> None:
        if not (runtimes := model.format.device_runtimes):
            raise InputError(f"a device runs a .tflite or an .onnx, and this is {model.format.description}")
        if not any(name.startswith(runtimes) for name in self.identity):
            raise InputError(
                f"{self._name} has nothing to run {model.format.description} with; "
                f"run `{self._login.python} -m pip install {runtimes[0]}` there"
            )

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        self.wait_for(self._disconnect())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
            await self._connection.wait_closed()
        for task in (others := asyncio.all_tasks() - {asyncio.current_task()}):
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)


def _options_for(login: SshLogin) -> asyncssh.SSHClientConnectionOptions:
    """What the login leaves open comes from ~/.ssh, as for ssh itself. Nothing there turns the host's check off."""
    given: dict[str, Any] = {"username": login.user, "password": login.password, "passphrase": login.passphrase}
    try:
        if login.host_key:
            given["known_hosts"] = ([asyncssh.import_public_key(login.host_key)], [], [])
        if login.private_key or login.key_file:
            key = login.private_key and asyncssh.import_private_key(login.private_key, login.passphrase)
            given["client_keys"] = [key or login.key_file]
        options = asyncssh.SSHClientConnectionOptions(
            host=login.host,
            port=login.port or (),
            config=(),
            agent_forwarding=False,
            x11_forwarding=False,
            ignore_encrypted=True,
            connect_timeout=SILENCE_SECONDS,
            keepalive_interval=SILENCE_SECONDS / _SIGNS_OF_LIFE,
            keepalive_count_max=_SIGNS_OF_LIFE - 1,
            compression_algs=None,
            encryption_algs=_CIPHERS,
            **{name: value for name, value in given.items() if value},
        )
    except (ValueError, OSError) as error:  # The library's words say what is wrong with a key, and hold none of it.
        raise InputError(f"the SSH keys or settings for {login.host} cannot be used: {first_line(error)}") from None
    if options.known_hosts is None:
        raise InputError(f"~/.ssh/config has UserKnownHostsFile none for {login.host}, but host keys must be checked")
    return options


class _SshPipes(Pipes):
    def __init__(self, device: SshDevice, process: asyncssh.SSHClientProcess[bytes]) -> None:
        self._wait_for, self._process, self._printed = device.wait_for, process, b""
        self._loop = process.channel.get_loop()
        self._listening = asyncio.run_coroutine_threadsafe(self._keep_what_it_prints(), self._loop)
        self._heartbeat = asyncio.run_coroutine_threadsafe(self._show_signs_of_life(), self._loop)

    async def _keep_what_it_prints(self) -> None:
        with contextlib.suppress(OSError, asyncssh.Error):
            while piece := await self._process.stderr.read(1 << 16):
                self._printed = (self._printed + piece)[-2000:]

    async def _show_signs_of_life(self) -> None:
        """Each message is queued whole, so these lines can only come between two."""
        while True:
            await asyncio.sleep(SILENCE_SECONDS / _SIGNS_OF_LIFE)
            await self._send(b"\n")

    async def _send(self, content: bytes) -> None:
        with contextlib.suppress(OSError, asyncssh.Error):
            self._process.stdin.write(content)

    def write(self, content: bytes) -> None:
        self._wait_for(self._send(content))

    def _receive(self, reading: Coroutine[Any, Any, bytes]) -> bytes:
        try:
            return self._wait_for(reading)
        except (OSError, EOFError, asyncssh.Error):
            return b""

    def readline(self) -> bytes:
        line = b""
        while not line.endswith(b"\n") and (piece := self._receive(self._process.stdout.readline())):
            line += piece  # The library returns a line that is longer than its window in pieces.
        return line

    def read(self, size: int) -> bytes:
        return self._receive(self._process.stdout.readexactly(size))

    def ending(self) -> tuple[int | None, str]:
        self._wait_for(self._process.wait_closed())
        self._listening.result()
        status = self._process.returncode
        # A shell that stays between the server and Python gives a signal as 128 plus its number.
        return 128 - status if status and 128 < status < 160 else status, self._printed.decode(errors="replace")

    def close(self) -> None:
        self._heartbeat.cancel()
        self._loop.call_soon_threadsafe(self._process.close)
