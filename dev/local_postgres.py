"""A real PostgreSQL server on loopback, from Debian's package, in a folder that goes with it."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
import urllib.parse
import uuid
from pathlib import Path

import psutil
import psycopg

from dev.local_kafka import free_port, wait_until


def programs_folder():
    return max(Path("/usr/lib/postgresql").glob("*/bin"), default=None)


class LocalPostgres(contextlib.AbstractContextManager):
    def __init__(self, password, **settings):
        self.port, self._password, self._process = free_port(), password, None
        self._folder = Path(tempfile.mkdtemp(prefix="postgres"))
        self._settings = {"listen_addresses": "127.0.0.1", "port": self.port, "unix_socket_directories": "", **settings}
        # It refuses to run as root.
        self._as_user = {"user": "nobody", "cwd": self._folder} if os.geteuid() == 0 else {}

    def __enter__(self):
        (self._folder / "password").write_text(self._password)
        if self._as_user:
            for path in (self._folder, self._folder / "password"):
                shutil.chown(path, "nobody")
        options = ["--username=blockmark", "--auth=scram-sha-256", f"--pwfile={self._folder}/password", "--no-sync"]
        command = [programs_folder() / "initdb", *options, "--encoding=UTF8", "--no-locale", self._folder / "data"]
        subprocess.run(command, check=True, capture_output=True, **self._as_user)
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._folder)

    def start(self):
        settings = [f"--{name}={value}" for name, value in self._settings.items()]
        with (self._folder / "log").open("ab") as log:
            command = [programs_folder() / "postgres", "-D", self._folder / "data", *settings]
            self._process = subprocess.Popen(command, stdout=log, stderr=log, **self._as_user)
        wait_until(self._answers, "PostgreSQL")

    def stop(self):
        self._process.send_signal(signal.SIGINT)
        self._process.wait()

    @contextlib.contextmanager
    def stopped(self):
        self.stop()
        try:
            yield
        finally:
            self.start()

    @contextlib.contextmanager
    def frozen(self):
        """It keeps its connections, and answers nothing."""
        server = psutil.Process(self._process.pid)
        server.suspend()
        processes = [server, *server.children()]
        try:
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.suspend()
            yield
        finally:
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.resume()

    def url(self, database="postgres"):
        return f"postgresql://blockmark:{urllib.parse.quote(self._password, safe='')}@127.0.0.1:{self.port}/{database}"

    def new_database(self):
        """Returns the URL of an empty one."""
        name = f"run{uuid.uuid4().hex}"
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def _answers(self):
        with contextlib.suppress(psycopg.OperationalError), psycopg.connect(self.url()):
            return True
        return False
