"""A device for tests: OpenSSH's own server on the loopback address, and a Python that has only the runtimes."""

import contextlib
import getpass
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import threading
from pathlib import Path

import psutil

from airflow_plugin.core.base.host import free_port
from airflow_plugin.core.base.processes import GuardedProcess

SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
RUNTIMES = ("numpy", "ai_edge_litert", "onnxruntime")


def bare_python(folder, libraries=RUNTIMES):
    """Return the folder of the programs of an environment that links to these libraries, and has no other."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    own = Path(sysconfig.get_path("purelib"))
    for library in libraries:
        for path in (*own.glob(library), *own.glob(f"{library}.libs"), *own.glob(f"{library}-*.dist-info")):
            next(folder.glob("lib/*/site-packages")).joinpath(path.name).symlink_to(path)
    return folder / "bin"


def new_key(path, passphrase=""):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-a", "1", "-N", passphrase, "-f", path], check=True)
    return Path(f"{path}.pub").read_text()


def stand_in_delegate(folder, name="delegate.so", *flags):
    source = Path(__file__).with_name("stand_in_delegate.c")
    subprocess.run(["cc", "-shared", "-fPIC", *flags, "-o", folder / name, source], check=True)
    return folder / name


class Device(contextlib.AbstractContextManager):
    """`client_home` is that of a user who has a key for it and knows its host key."""

    def __init__(self, folder, programs=None):
        self.folder, self.port, self.client_home = folder, free_port(), folder / "client"
        self.own_files = folder / "home"
        for made in (self.client_home / ".ssh", self.own_files):
            made.mkdir(parents=True)
        self.host_key = new_key(folder / "host_key")
        (folder / "authorized_keys").write_text(new_key(self.client_home / ".ssh/id_ed25519"))
        self.url = self.known_at(self.port)
        self.programs = programs or bare_python(folder / "python")
        (folder / "sshd_config").write_text(
            f"ListenAddress 127.0.0.1:{self.port}\nHostKey {folder}/host_key\nPidFile none\nStrictModes no\n"
            f"AuthorizedKeysFile {folder}/authorized_keys\nPasswordAuthentication no\nKbdInteractiveAuthentication no\n"
            f"SetEnv PATH={self.programs}:/usr/bin:/bin HOME={self.own_files} TMPDIR={self.own_files}\n"
        )
        if os.geteuid() == 0:
            os.makedirs("/run/sshd", exist_ok=True)
        self._server = GuardedProcess([SSHD, "-D", "-f", folder / "sshd_config", "-E", folder / "log"])
        while self._server.process.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    return
        raise AssertionError((folder / "log").read_text())

    def known_at(self, port):
        with (self.client_home / ".ssh/known_hosts").open("a") as file:
            file.write(f"[127.0.0.1]:{port} {self.host_key}")
        return f"ssh://{getpass.getuser()}@127.0.0.1:{port}"

    def processes(self):
        """Return whatever runs on behalf of a login."""
        return psutil.Process(self._server.process.pid).children(recursive=True)

    def __exit__(self, *_):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self._server.close()


class Cable(contextlib.AbstractContextManager):
    """Leads to a device. Once `bytes_left` have gone there, it is pulled: nothing passes, and nothing is closed."""

    def __init__(self, device):
        self.bytes_left, self._sockets = float("inf"), [socket.create_server(("127.0.0.1", 0))]
        self.url = device.known_at(self._sockets[0].getsockname()[1])
        threading.Thread(target=self._accept, args=(device.port,), daemon=True).start()

    def _accept(self, port):
        with contextlib.suppress(OSError):
            while True:
                self._sockets += (ends := [self._sockets[0].accept()[0], socket.create_connection(("127.0.0.1", port))])
                for arguments in ((*ends, True), (*ends[::-1], False)):
                    threading.Thread(target=self._carry, args=arguments, daemon=True).start()

    def _carry(self, source, destination, counts):
        with contextlib.suppress(OSError):
            while (piece := source.recv(1 << 16)) and self.bytes_left > 0:
                self.bytes_left -= len(piece) * counts
                destination.sendall(piece)
            if self.bytes_left > 0:
                destination.shutdown(socket.SHUT_WR)

    def __exit__(self, *_):
        for each in self._sockets:
            with each, contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
