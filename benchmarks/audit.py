"""`clickpen audit` with the airline's rules, on a log of this many MB, beside only parsing it."""

import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.timing import Figures

SIZE, PEERS, DEFAULT_PEERS = 1_000, ("json",), ("json",)

_RULES = f"{Path(__file__).parent.parent / 'examples/airline.py'}:rules"
_PARSE = "import json, sys\nfor line in open(sys.argv[1], encoding='utf-8'): json.loads(line)"


def conversation(number: int) -> dict[str, Any]:
    """Return 31 messages with six calls, in 16 KB. Every second one cancels without a yes."""
    draw, id = random.Random(number), f"R{number}"

    def words(count: int) -> str:
        return " ".join(draw.choices(["flight", "bag", "the", "seat", "change", "fare"], k=count))

    def talk(text: str = "") -> Iterator[dict[str, Any]]:
        yield {"role": "user", "content": f"{text} {words(25)}"}
        yield {"role": "assistant", "content": words(60)}

    def call(name: str, arguments: object, result: object) -> Iterator[dict[str, Any]]:
        function = {"name": name, "arguments": json.dumps(arguments)}
        calls = [{"id": f"call_{name}", "type": "function", "function": function}]
        yield {"role": "assistant", "content": None, "tool_calls": calls}
        yield {"role": "tool", "tool_call_id": f"call_{name}", "content": json.dumps(result)}

    flights = [{"flight_number": f"CP{n}", "date": "2024-05-20", "price": 90} for n in range(4)]
    people = [{"first_name": "A", "last_name": "B", "dob": "1990-01-01"}] * 2
    trip = {"reservation_id": id, "cabin": "business", "flights": flights, "passengers": people}
    trip |= {"created_at": "2024-05-01T10:00:00"}
    messages = [{"role": "system", "content": words(1_100)}, *talk(), *talk(), *talk()]
    messages += call("get_user_details", {"user_id": "u"}, {"notes": words(150)})
    messages += call("get_reservation_details", {"reservation_id": id}, trip)
    for _ in range(3):
        messages += [*talk(), *call("search_flights", {"to": "B"}, flights * 3)]
    messages += [*talk(), *talk("No" if number % 2 else "Yes")]
    messages += [*call("cancel_reservation", {"reservation_id": id}, trip), *talk()]
    return {"id": number, "messages": messages}


def write_log(path: Path, megabytes: float) -> int:
    """Write the log, and return how many breaches it has."""
    block = "".join(json.dumps(conversation(number)) + "\n" for number in range(20))
    blocks = max(1, round(megabytes * 1e6 / len(block)))
    with path.open("w", encoding="utf-8") as file:
        file.writelines(block for _ in range(blocks))
    return blocks * 10


def measured(peer: str, *arguments: object) -> tuple[Figures, int]:
    """Return the figures of a Python process, and how many breaches it printed."""
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        count = sum(b" breaks confirmed" in line for line in process.stdout or ())
        used = os.wait4(process.pid, 0)[2]
    cpu, peak = round(used.ru_utime + used.ru_stime, 2), round(used.ru_maxrss / 1024, 1)
    return {"workload": "audit", "peer": peer, "cpu_s": cpu, "peak_mib": peak}, count


def run(size: int, peers: Sequence[str]) -> list[Figures]:
    found: dict[str, Figures] = {}
    with tempfile.TemporaryDirectory(prefix="clickpen-") as folder:
        for megabytes in (size / 10, size):
            breaches = write_log(log := Path(folder, "log.jsonl"), megabytes)
            ours, count = measured("clickpen", "-m", "clickpen", "audit", _RULES, log)
            assert count == breaches, f"the audit found {count} of {breaches} breaches"
            for each in [ours, *(measured(peer, "-c", _PARSE, log)[0] for peer in peers)]:
                tenth = found.get(each["peer"], each)["peak_mib"]
                found[each["peer"]] = each | {"peak_mib_at_a_tenth": tenth}
    return list(found.values())


def ratios(figures: dict[str, Figures]) -> Iterator[str]:
    ours = figures["clickpen"]
    yield f"the audit takes {ours['cpu_s'] / figures['json']['cpu_s']:.2f} times the CPU of parsing"
    yield f"and {ours['peak_mib'] / ours['peak_mib_at_a_tenth']:.2f} times its memory at a tenth"
