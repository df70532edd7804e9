import pytest

from tests.cli.command import hear, posix, started

FILE = """
import sys
from clickpen import Answer, Schedule
from clickpen.testing import ScriptedModel

def report(chain):
    print("asked for", chain.question, file=sys.stderr, flush=True)
    return "Done"

agent, other = Answer(ScriptedModel(*[report] * 100)), Answer(ScriptedModel())
ours = Schedule("ours", agent, "* * * * * *", input="the report")
"""


@posix
@pytest.mark.parametrize("command", [["worker"], ["serve", "--port", "0"]])
def test_the_files_schedules_run_if_their_flows_are_given(cli, tmp_path, command):
    listed = 'schedules = [ours, Schedule("theirs", other, "0 9 * * *", input="Go")]'
    (file := tmp_path / "daily.py").write_text(FILE + listed, "utf-8")
    with started(*command, f"{file}:agent", "--store", tmp_path / "runs.db") as process:
        hear(process, "schedule ours: * * * * * * in UTC")
        hear(process, "schedule theirs: not run here")
        hear(process, "asked for the report")
        process.terminate()
        assert process.wait() == 0
    runs = cli("runs", "--json").json["output"]
    (record,) = [run["id"] for run in runs if run["name"] == "schedule:ours"]
    # The signal may leave a call to the record unread, which the list notes in place of the name.
    assert "named schedule:ours" in cli("show", record).stdout
    assert cli("preflight", "daily.py:agent").returncode == 0  # It knows the schedule's record.


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ("schedules = [ours, 'daily']", "schedules is a list"),
        ("Schedule('bad', agent, '0 25 * * *')", "line 12: ValueError: the schedule 'bad'"),
    ],
)
def test_a_bad_schedule_is_wrong_usage(cli, tmp_path, line, error):
    (tmp_path / "daily.py").write_text(FILE + line, "utf-8")
    done = cli("worker", "daily.py:agent")
    assert done.returncode == 2 and error in done.stderr


@posix
def test_an_audit_does_not_count_a_schedules_record_as_a_run(cli, tmp_path):
    yearly = 'schedules = [Schedule("yearly", agent, "0 0 29 2 *", input="Go")]\n'
    rules = "from clickpen.rules import rule\nrules = [rule('pay')(lambda: None)]"
    (file := tmp_path / "daily.py").write_text(FILE + yearly + rules, "utf-8")
    with started("worker", f"{file}:agent", "--store", tmp_path / "runs.db") as process:
        hear(process, "schedule yearly")
        while "named schedule:yearly" not in cli("runs").stdout:
            assert process.poll() is None
    assert "in 0 runs" in cli("audit", "daily.py:rules").stdout
