"""Empty stores of both kinds. The PostgreSQL is a real one, started here."""

import os
import shutil
import sqlite3
import subprocess
import tempfile
import time
import uuid
from contextlib import closing, contextmanager
from pathlib import Path

import pytest


class Server:
    """Listens only on a socket in its own folder."""

    def __init__(self, programs):
        self.programs, self.folder = programs, Path(tempfile.mkdtemp(prefix="clickpen-pg-"))
        self.user = "postgres" if os.geteuid() == 0 else None  # it refuses to run as root
        if self.user:
            shutil.chown(self.folder, self.user)
        self._run("initdb", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-sync")

    def start(self):
        settings = f"-k {self.folder} -c listen_addresses=''"
        self._run("pg_ctl", "start", "-w", "-l", self.folder / "log", "-o", settings)

    def stop(self):
        """As if it had crashed."""
        self._run("pg_ctl", "stop", "-w", "-m", "immediate")

    def new_store(self):
        server, schema = f"postgresql://postgres@/postgres?host={self.folder}", uuid.uuid4().hex
        sql(server, f"CREATE SCHEMA s{schema}")
        return f"{server}&options=-csearch_path%3Ds{schema}"

    def _run(self, program, *arguments):
        command = [self.programs / program, "-D", self.folder / "data", *arguments]
        subprocess.run(command, check=True, user=self.user, cwd="/", stdout=subprocess.DEVNULL)


def new_server():
    on_path = [Path(found).resolve()] if (found := shutil.which("initdb")) else []
    programs = [*sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")), *on_path]
    if not programs:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("PostgreSQL is not installed")
    server = Server(programs[-1].parent)
    server.start()
    return server


@pytest.fixture(scope="session")
def postgres():
    server = new_server()
    yield server
    server.stop()
    shutil.rmtree(server.folder)


@pytest.fixture(params=["sqlite", "postgres"])
def store(request, tmp_path):
    if request.param == "sqlite":
        return str(tmp_path / "runs.db")
    return request.getfixturevalue("postgres").new_store()


def connect(store):
    if not store.startswith("postgresql:"):
        return closing(sqlite3.connect(store, isolation_level=None))
    import psycopg

    return closing(psycopg.connect(store, autocommit=True))


def sql(store, statement):
    with connect(store) as db:
        cursor = db.execute(statement)
        return [tuple(row) for row in cursor.fetchall()] if cursor.description else []


TABLES = ["clickpen_" + name for name in ("runs", "steps", "messages", "names", "watches")]


def everything(store):
    """All that the store holds about runs."""
    return {table: sorted(sql(store, f"SELECT * FROM {table}"), key=repr) for table in TABLES}


@contextmanager
def behind_pgbouncer(server):
    """Gives a new database's URL through a pooler in transaction mode, with two connections."""
    if not (program := shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("PgBouncer is not installed")
    folder, name = server.folder, f"d{uuid.uuid4().hex}"
    sql(f"postgresql://postgres@/postgres?host={folder}", f"CREATE DATABASE {name}")
    (folder / "users").write_text('"postgres" ""\n')
    (folder / "pooler.ini").write_text(
        f"[databases]\n{name} = host={folder}\n[pgbouncer]\nunix_socket_dir = {folder}\n"
        "listen_port = 6432\nauth_type = trust\nauth_file = users\npool_mode = transaction\n"
        "default_pool_size = 2\nserver_round_robin = 1\n"
    )
    with subprocess.Popen([program, "-q", "pooler.ini"], user=server.user, cwd=folder) as pooler:
        try:
            while not (folder / ".s.PGSQL.6432").exists():
                assert pooler.poll() is None
                time.sleep(0.01)
            yield f"postgresql://postgres@/{name}?host={folder}&port=6432"
        finally:
            pooler.terminate()
