import asyncio
import json
import logging
import shutil
import sys
from pathlib import Path
from subprocess import CompletedProcess

import pytest

from clickpen import Runtime
from clickpen.cli import main
from clickpen.cli.loading import load_file


class Done(CompletedProcess):
    @property
    def json(self):
        return json.loads(self.stdout)


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs the command in this process, in an empty folder that has shop.py."""
    shutil.copy(Path(__file__).with_name("shop.py"), tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CLICKPEN_STORE", raising=False)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(logging.lastResort, "formatter", None)

    def run(*arguments, input=""):
        (tmp_path / "input").write_text(input, "utf-8")
        monkeypatch.setattr(sys, "argv", ["clickpen", *map(str, arguments)])
        with (tmp_path / "input").open(encoding="utf-8") as file, pytest.raises(SystemExit) as exit:
            monkeypatch.setattr(sys, "stdin", file)
            main()
        sys.modules.pop("shop", None)
        return Done(arguments, exit.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def ledger(tmp_path):
    """What the tools have done."""
    file = tmp_path / "ledger"
    return lambda: file.read_text("utf-8").splitlines() if file.exists() else []


@pytest.fixture
def stored(cli):
    """Starts a run of one of shop.py's machines from Python, and leaves it in runs.db."""

    async def start(name, id):
        machine = getattr(load_file(Path("shop.py")), name)
        async with Runtime(store="runs.db") as runtime:
            await runtime.spawn(machine() if isinstance(machine, type) else machine, id=id)
        del sys.modules["shop"]

    return lambda name, id="a": asyncio.run(start(name, id))
