import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_another_corpus_is_replayed_a_test_a_line_and_a_wrong_trace_fails(tmp_path):
    lines = (ROOT / "tests/conformance/named.jsonl").read_text("utf-8").splitlines()[:3]
    wrong = json.loads(lines[0])
    wrong["expected"][1:3] = reversed(wrong["expected"][1:3])
    (corpus := tmp_path / "other.jsonl").write_text("\n".join([*lines, json.dumps(wrong)]), "utf-8")
    command = [sys.executable, "-m", "pytest", "-q", "tests/conformance", "--corpus", corpus]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert "1 failed, 3 passed" in done.stdout
