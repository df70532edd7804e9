"""After a storm: compare what senders and tools saw with what the store holds."""

import json
import re
import signal
from collections import Counter, defaultdict

from clickpen.llm import Assistant, ToolResult, UnsendableChain, User
from clickpen.store import Store, Unreadable
from clickpen.store.crash_counts import CRASH_LOOP
from tests.durable.kills_desk import UNSAFE, answer_to, calls_for, desk, pause_for, tally

UNKNOWN = "The call was cut off. Its outcome is unknown"


class Audit:
    """`findings` has what went wrong, by kind. `figures` says how hard the storm was."""

    def __init__(self, record):
        self._record, self.findings, self._results = record, defaultdict(list), Counter()
        self._starts = defaultdict(list)  # of tools, by tag
        for line in record.journal.lines("start"):
            if line["name"] != "model":
                self._starts[line["tag"]].append(line)
        self._ends = {line["receipt"]: line for line in record.journal.lines("end")}
        self._committed = {}  # by receipt: the time of the first step that has it

    async def run(self, store):
        record = self._record
        async with Store(store) as runs:
            for id, accepted in record.accepted.items():
                try:
                    await self._conversation(runs, id, accepted)
                except (LookupError, Unreadable) as error:
                    self.findings["run unreadable"].append(f"{id}: {error}")
            if record.backlog:
                counted = (await runs.snapshot("tally", tally)).data
                self._check(counted == record.backlog, "backlog miscounted", counted)
        self._tools()
        self._note("conversation stuck", record.stuck)
        self._note(
            "worker crashed", [p for p, code in record.kills.items() if code != -signal.SIGKILL]
        )
        errors = [line["text"] for line in record.journal.lines("error")]
        self._note("error logged", [text for text in errors if CRASH_LOOP not in text])
        return self

    def _note(self, kind, cases):
        if cases:
            self.findings[kind] += cases

    def _check(self, holds, kind, case):
        self._note(kind, [] if holds else [case])

    async def _conversation(self, runs, id, accepted):
        for step in await runs.history(id):
            for receipt in re.findall(r"receipt-\w+", json.dumps(step.content)):
                self._committed.setdefault(receipt, step.time)
        replies = [each for text in accepted for each in self._record.replies[text]]
        for error in (each["error"] for each in replies if isinstance(each, dict)):
            unsendable = "UnsendableChain" in error  # the model checks each request
            self._note("chain unsendable" if unsendable else "request failed", [f"{id}: {error}"])
        if id in self._record.stuck:
            return
        chain = (await runs.snapshot(id, desk)).data.chain
        try:
            chain.user("And then?").check()
        except UnsendableChain as error:
            self._note("chain unsendable", [f"{id}: {error}"])
        turns = []
        for message in chain:
            if isinstance(message, User):
                turns.append([])
            turns[-1].append(message)
        asked = [turn[0].text for turn in turns]
        self._note("message lost", [text for text in accepted if text not in asked])
        self._note("message handled twice", [text for text in accepted if asked.count(text) > 1])
        in_order = [text for text in accepted if text in asked] == list(dict.fromkeys(asked))
        self._check(in_order, "messages out of order", asked)
        for turn in turns:
            self._turn(*turn)

    def _turn(self, question, *rest):
        results = [each for each in rest if isinstance(each, ToolResult)]
        texts, answer = {each.call_id: each.text for each in results}, answer_to(results)
        whole = []
        for calls in calls_for(question.text):
            whole += [Assistant(calls=calls), *(call.id for call in calls)]
        seen = [each.call_id if isinstance(each, ToolResult) else each for each in rest]
        if seen != [*whole, Assistant(answer)]:
            self._note("turn incomplete", [question.text])
            return
        for reply in self._record.replies.get(question.text, ()):
            self._check(reply == answer, "reply differs from the chain", (question.text, reply))
        self._calls(question.text, texts)

    def _calls(self, text, results):
        for call in (call for calls in calls_for(text) for call in calls):
            tag, result = call.id, results.get(call.id, "")
            starts = self._starts.get(tag, [])
            approved, decided = self._record.decisions.get(tag, (False, 0))
            if call.name == "helper" and result.startswith("{"):
                self._calls(call.args["input"], json.loads(result))
            elif call.name == "remind":
                waited = float(result.removeprefix("waited ")) if "waited" in result else 0
                self._check(waited > pause_for(tag) - 0.01, "timer wrong", (tag, result))
            elif call.name == "waive":
                self._check("in time" in result and not starts, "timer wrong", (tag, result))
            elif call.name == "refund" and not approved:
                self._check("denied by mo" in result and not starts, "decision ignored", tag)
            elif call.name in UNSAFE and result.startswith(UNKNOWN):
                self._results["unknown"] += 1
            else:
                real = self._ends.get(result, {}).get("tag") == tag
                self._check(real, "result from nowhere", (tag, result))
            self._check(all(each["time"] > decided for each in starts), "decision ignored", tag)

    def _tools(self):
        users = defaultdict(set)
        for tag, starts in self._starts.items():
            once = len(starts) == 1 or starts[0]["name"] not in UNSAFE
            self._check(once, "unsafe tool started twice", tag)
            self._check(len({each["key"] for each in starts}) == 1, "key changed", tag)
            for start in starts:
                users[start["key"]].add(tag)
            kept = [
                self._committed[s["receipt"]] for s in starts if s["receipt"] in self._committed
            ]
            for start in (each for each in starts if kept and each["time"] > min(kept)):
                # No lease can stop a process that was frozen just as it was about to start a tool.
                thawed = any(p == start["pid"] and t < min(kept) for p, t in self._record.freezes)
                first = next(each for each in starts if each["pid"] == start["pid"]) is start
                stale = thawed and first and start["receipt"] not in self._committed
                self._check(stale, "finished tool repeated", tag)
                self._results["stale"] += stale
        self._note("key shared", [sorted(tags) for tags in users.values() if len(tags) > 1])

    @property
    def figures(self):
        record, lines = self._record, self._record.journal.lines
        cut = [each for each in lines("start") if each["receipt"] not in self._ends]
        unsaved = [
            end
            for receipt, end in self._ends.items()
            if end["name"] != "model" and receipt not in self._committed
        ]
        dropped = {each["pid"] for each in lines("warning") if "taken over" in each["text"]}

        def kills(found):
            return len(record.kills.keys() & {each["pid"] for each in found})

        return {
            "kills": len(record.kills),
            "kills during a tool or a model request": kills(cut),
            "kills during an unsafe tool": kills(e for e in cut if e["name"] in UNSAFE),
            "kills inside a transaction": kills(
                each for each in lines("trap") if each["moment"].endswith("is written")
            ),
            "freezes": len(record.freezes),
            "workers that lost a run while alive": len(dropped),
            "runs parked, and retried": sum(CRASH_LOOP in each["text"] for each in lines("error")),
            "conversations": len(record.accepted),
            "messages": sum(map(len, record.accepted.values())),
            "messages in backlogs": record.backlog,
            "model requests refused": len(lines("refused")),
            "resends": record.resends,
            "decisions": len(record.decisions),
            "tool calls": len(self._starts),
            "tools that ended, and whose result was never committed": len(unsaved),
            "safe calls repeated": sum(len(each) > 1 for each in self._starts.values()),
            "unsafe calls of unknown outcome": self._results["unknown"],
            "safe calls started late by a thawed worker": self._results["stale"],
        }
