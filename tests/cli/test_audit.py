"""`clickpen audit` on logs, in the forms that people save them in."""

import gzip
import json
from pathlib import Path

import pytest

from clickpen.audit import log_reader
from tests.cli.command import posix, terminal

AIRLINE = f"{Path(__file__).parents[2] / 'examples/airline.py'}:rules"
RULES = """
from dataclasses import dataclass
from decimal import Decimal
from clickpen import Context, Guardrail, Memory, ReAct
from clickpen.rules import Ask, Past, SendBack, rule
from clickpen.testing import ScriptedModel

def look_up(order: int) -> str: ...
def refund(order: int, amount: Decimal = Decimal(1)) -> str: ...

@dataclass
class Plan:
    limit: int = 0

@rule(refund)
def limit(amount: Decimal, past: Past):
    if amount + sum(call.args["amount"] for call in past.calls(refund)) > 100:
        return Ask("over 100")

@rule(refund)
def seen(order: int, past: Past):
    if not any(c.args["order"] == order and c.status == "done" for c in past.calls(look_up)):
        return SendBack(f"unseen after {past.said[-1]}")

@rule("refund")
def planned(amount, plan: Context[Plan]):
    return SendBack("no") if amount > plan.limit else None

@rule(refund)
def noted(plan: Memory[Plan]): ...

@rule(refund)
def misspelt(amuont): ...

rules = [limit, seen]
plain = ReAct(ScriptedModel(), tools=[look_up, refund])
agent = Guardrail(plain, rules=rules)
"""


def user(text):
    return {"role": "user", "content": text}


def calling(name, *arguments):
    functions = [{"name": name, "arguments": json.dumps(each)} for each in arguments]
    listed = [{"id": "c", "type": "function", "function": each} for each in functions]
    return {"role": "assistant", "content": None, "tool_calls": listed}


def result(text="ok"):
    return {"role": "tool", "tool_call_id": "c", "content": text}


def refunds(*amounts):
    return calling("refund", *({"order": 7, "amount": amount} for amount in amounts))


LOOKED_UP = [user("Hi"), calling("look_up", {"order": "7"}), result()]
LOG = [
    {"id": "a", "messages": [*LOOKED_UP, refunds(60), result(), refunds("60"), result()]},
    {"id": "b", "messages": [*LOOKED_UP, refunds(60), result()]},
    {"id": "c", "messages": [user("Café"), refunds(1), result()]},
]
FOUND = [("a", 5, "limit"), ("c", 1, "seen")]


def lines(log, end="\n", **options):
    return "".join(json.dumps(each, ensure_ascii=False, **options) + end for each in log)


@pytest.fixture
def audit(cli):
    Path("policy.py").write_text(RULES)

    def run(log, name="rules", *options):
        log = lines([{"id": "x", "messages": log}]) if isinstance(log, list) else log
        Path("log").write_bytes(log.encode() if isinstance(log, str) else log)
        return cli("audit", name if ":" in name else f"policy.py:{name}", "log", *options)

    return run


@pytest.fixture
def found(audit):
    def run(log, name="rules", *options):
        run.done = audit(log, name, "--json", *options)
        return [tuple(each.values()) for each in run.done.json["output"]]

    return run


def test_it_prints_each_breach_and_then_a_count_for_each_rule(audit):
    done = audit(lines(LOG))
    assert done.returncode == 1
    assert done.stdout.splitlines() == [
        "a, message 5: refund breaks limit: not approved: over 100",
        "c, message 1: refund breaks seen: unseen after Café",
        "",
        "limit       1 in 4 calls",
        "seen        1 in 4 calls",
        "2 breaches in 3 conversations, with 6 calls in all",
    ]
    clean = audit(lines(LOG[1:2]), "rules", "--json")
    assert (clean.returncode, clean.json["status"], clean.json["output"]) == (0, "done", [])


def test_the_name_is_a_list_a_rule_or_a_machine(audit, found):
    assert found(lines(LOG), "agent") == FOUND
    output = audit(lines(LOG), "limit", "--json").json["output"]
    assert output == [{"id": "a", "message": 5, "rule": "limit"}]


FORMS = {
    "crlf and blank lines": "\r\n" + lines(LOG, "\r\n \r\n"),
    "joined files with a bom": "".join("\ufeff" + lines([each]) for each in LOG),
    "utf-16": lines(LOG).encode("utf-16"),
    "no last newline": lines(LOG).strip(),
    "gzip": gzip.compress(lines(LOG[:1]).encode()) + gzip.compress(lines(LOG[1:]).encode()),
    "roles in capitals": lines(LOG).replace('"user"', '"USER"').replace('"tool"', '"Tool"'),
    "an array": json.dumps(LOG),
    "an indented array": json.dumps(LOG, indent=2),
    "indented objects": lines(LOG, indent=2),
}


@pytest.mark.parametrize("chunk", [7, 1 << 18])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_a_log_has_the_same_breaches(found, monkeypatch, form, chunk):
    monkeypatch.setattr(log_reader, "_CHUNK", chunk)
    assert found(FORMS[form]) == FOUND
    assert found.done.json["error"] == "2 breaches of the rules"


@pytest.mark.parametrize("write", [lines, json.dumps])
def test_a_conversation_with_no_id_has_its_number(found, write):
    wanted = [("#1", 5, "limit"), ("#3", 1, "seen")]
    assert found(write([each["messages"] for each in LOG])) == wanted
    assert found(write([{"messages": each["messages"]} for each in LOG])) == wanted


@pytest.mark.parametrize(
    ("damage", "why"),
    [
        ('{"id": "z", "messages": [', "it is not JSON"),
        ('{"id": "z", "messages": [{"role": "us', "it is not JSON"),
        ("[2024-05-15] INFO started", "it is not JSON"),
        ("[" * 100_000, "it is nested too deeply"),
        ('{"id": "z"}', "it is no conversation"),
        (
            '{"messages": [{"role": "ai"}]}',
            "message 0 cannot be read: Chat Completions has no role",
        ),
        ('[{"role": "assistant", "content": [{"type": "tool_use"}]}]', "message 0 cannot be read"),
    ],
    ids=range(7),
)
def test_a_damaged_line_is_reported_by_its_number_and_the_rest_are_read(found, damage, why):
    assert found(f"{lines(LOG[:1])}\n{damage}\n{lines(LOG[1:])}") == FOUND
    notice, _ = found.done.stderr.splitlines()
    assert notice.startswith(f"clickpen: line 3 is not audited: {why}")
    assert found.done.json["error"].endswith("1 part could not be audited")


@pytest.mark.parametrize("id", ["a", "b"])
def test_damage_in_an_indented_array_costs_one_conversation(found, id):
    log = json.dumps(LOG, indent=2).replace(f'"{id}",', f'"{id}"')
    assert found(log) == [each for each in FOUND if each[0] != id]
    assert found.done.json["error"].endswith("1 part could not be audited")


def test_a_gzip_file_that_is_cut_short_is_read_up_to_there(found):
    packed = gzip.compress(lines(LOG).encode()) + gzip.compress(lines(LOG).encode())[:30]
    assert found(packed) == FOUND
    assert "the file from line 4 on is not audited" in found.done.stderr


def test_calls_of_one_message_count_together_and_see_no_result_of_each_other(found):
    assert found([*LOOKED_UP, refunds(40, 40, 40), *[result()] * 3]) == [("x", 3, "limit")]
    both = calling("look_up", {"order": 7})
    both["tool_calls"] += refunds(1)["tool_calls"]
    assert found([user("Hi"), both, result(), result()]) == [("x", 1, "seen")]


def test_a_call_with_no_result_counts_and_one_that_was_not_run_does_not(found):
    assert found([*LOOKED_UP, refunds(60), user("Well?"), refunds(60)]) == [("x", 5, "limit")]
    assert found([*LOOKED_UP, refunds(600), result("Not run: no"), refunds(60), result()]) == []
    failed = [*LOOKED_UP[:2], result("Error: no such order"), refunds(1)]
    assert found(failed) == [("x", 3, "seen")]


def test_the_legacy_form_and_content_in_parts(audit):
    parts = [{"type": "text", "text": "See"}, {"type": "image_url", "image_url": {"url": "x"}}]
    look_up = {"role": "assistant", "function_call": {"name": "look_up", "arguments": {"order": 8}}}
    refund = {"name": "refund", "arguments": '{"order": 8}'}
    done = {"role": "function", "name": "look_up", "content": [{"type": "text", "text": "ok"}]}
    log = [user(parts), look_up, done, {"role": "assistant", "function_call": refund}, refunds(1)]
    assert audit(log).stdout.splitlines()[:2] == [
        "x, message 4: refund breaks seen: unseen after See",
        "",
    ]


def test_arguments_that_the_signature_rejects_are_judged_as_far_as_they_can_be(audit, found):
    extra = calling("refund", {"order": "7", "amount": "101", "reason": "late"})
    assert found([*LOOKED_UP, extra]) == [("x", 3, "limit")]
    assert "failed" not in found.done.stderr
    failed = audit([*LOOKED_UP, refunds("lots")])
    assert "refund breaks limit: the rule failed: TypeError" in failed.stdout
    assert (failed.returncode, "the rule itself failed" in failed.stderr) == (1, True)
    assert found([*LOOKED_UP, calling("refund", [7])]) == []
    assert "line 1, message 3 is not audited: the arguments of refund" in found.done.stderr


def test_a_context_is_given_as_an_option(found):
    log = [*LOOKED_UP, refunds(5, 6)]
    assert found(log, "planned", "--context", '{"limit": 5}') == [("x", 3, "planned")]


@pytest.mark.parametrize(
    ("log", "name", "message"),
    [
        (LOOKED_UP, "planned", "--context is missing"),
        (LOOKED_UP, "noted", "takes Memory[...], which a log does not have"),
        (LOOKED_UP, "misspelt", "takes 'amuont', but the parameters of refund are order, amount"),
        (LOOKED_UP, "plain", "policy.py:plain has no rules"),
        (LOOKED_UP, "rulez", "its rules are: limit, seen"),
        ("", "rules", "log has no conversation"),
        (b"SQLite format 3\0", "rules", "write --store log"),
    ],
)
def test_wrong_usage_says_what_to_do(audit, log, name, message):
    done = audit(log, name)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


def test_text_from_a_log_stays_text(audit):
    log = [{"id": "a\x1b[2J\nb", "messages": [user("\x1b]0;x\x07[red]"), refunds(1)]}]
    first = audit(lines(log)).stdout.splitlines()[0]
    assert first.isprintable()
    assert first.endswith("[red]")


def test_the_airlines_rules_read_the_results_of_any_tool(found):
    trip = {"reservation_id": "R", "cabin": "economy", "created_at": "2024-05-01T10:00:00"}
    trip["flights"] = [{"flight_number": "X1", "date": "2024-05-14", "price": 3}]
    cancel = calling("cancel_reservation", {"reservation_id": "R"})
    log = [user("Yes."), cancel, result("Error"), calling("find", {}), result(trip)]
    assert found([*log, user("Yesterday"), cancel], AIRLINE) == [
        ("x", 1, "looked_up_first"),
        *[("x", 6, name) for name in ("confirmed", "not_flown", "may_cancel")],
    ]


def test_a_verdict_shows_in_words_and_a_store_is_audited(cli):
    model = 'ScriptedModel(calls(("refund", {"order": 7})), "ok")'
    source = RULES.replace("ScriptedModel()", model).replace("import Scr", "import calls, Scr")
    Path("policy.py").write_text(source)
    words = "the rule seen sends back refund: unseen after Go"
    assert words in cli("run", "policy.py:agent", "Go", "--store", "runs.db", "--id", "a").stderr
    assert words in cli("show", "a").stdout
    steps = cli("show", "a", "--json").json["output"]["steps"]
    assert [each["rule"] for step in steps for each in step.get("verdicts", ())] == ["seen"]
    assert cli("audit", "policy.py:agent").returncode == 0
    cli("run", "policy.py:plain", "Go", "--store", "runs.db", "--id", "b")
    done = cli("audit", "policy.py:agent", "--store", "runs.db")
    assert (done.returncode, done.stdout.splitlines()[0]) == (
        1,
        "b, step 2: refund breaks seen: unseen after Go",
    )
    assert cli("audit", "policy.py:agent", "--machine", "Guardrail").returncode == 0
    assert cli("audit", "policy.py:agent", "--machine", "Gardrail").returncode == 2


@posix
def test_a_terminal_has_a_progress_bar(tmp_path):
    (tmp_path / "policy.py").write_text(RULES)
    (tmp_path / "log").write_text(lines(LOG), "utf-8")
    with terminal("audit", f"{tmp_path}/policy.py:rules", tmp_path / "log", term="xterm") as screen:
        screen.expect("a, message 5: refund breaks limit")
        screen.expect("100%")
        screen.expect("2 breaches in 3 conversations")
