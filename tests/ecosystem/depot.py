"""An MCP server that can misbehave, in the protocol of 2025. It needs no SDK, so it starts at once.

As a script, `depot.py FOLDER [QUIRK]` speaks on its standard streams. It notes its pid and each
call in that folder.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

AMOUNT = {
    "type": "object",
    "properties": {"amount": {"type": "integer"}, "memo": True, "unit": {"default": "EUR"}},
    "required": ["amount"],
}
TOOLS = [
    {"name": "pay", "description": "Pay.", "inputSchema": AMOUNT},
    {"name": "stock", "annotations": {"readOnlyHint": True}},
    {"name": "give"},
    {"name": "refuse"},
    {"name": "die"},
    {"name": "peek_and_die", "annotations": {"idempotentHint": True}},
    {"name": "hang"},
    {"name": "files.read"},
    {"name": "files_read"},
    {"name": "x" * 100},
    {"name": "odd", "inputSchema": {"type": "object", "properties": {"a": {"pattern": r"\p{L}"}}}},
]
TASK_ONLY = {"name": "research", "inputSchema": AMOUNT, "execution": {"taskSupport": "required"}}
INVALID = [
    {"name": "bare"},
    {"name": "text", "inputSchema": {"type": "string"}},
    {"name": "listed", "inputSchema": {"type": "object", "properties": ["a"]}},
    "no object",
]


def answer(request, folder, quirk=""):
    """The reply to a message, if it has one."""
    if "id" not in request:
        return None
    params, reply = request.get("params") or {}, {"jsonrpc": "2.0", "id": request["id"]}
    if request["method"] == "initialize":
        about = {"serverInfo": {"name": "depot", "version": "1"}, "capabilities": {"tools": {}}}
        return reply | {"result": about | {"protocolVersion": "2025-06-18"}}
    if request["method"] == "tools/list" and quirk == "tasks":
        return reply | {"result": {"tools": [*INVALID, TOOLS[0], TASK_ONLY]}}
    if request["method"] == "tools/list":
        at = int(params.get("cursor", 0))
        page = [{"inputSchema": {"type": "object"}} | each for each in TOOLS[at : at + 3]]
        more = {"nextCursor": str(at + 3)} if at + 3 < len(TOOLS) else {}
        return reply | {
            "result": {"tools": page} | (more or {"nextCursor": "3"} if quirk else more)
        }
    if request["method"] != "tools/call":
        return reply | {"error": {"code": -32601, "message": "Method not found"}}
    name, arguments = params["name"], params.get("arguments") or {}
    note(folder / "calls", json.dumps([name, arguments, params.get("_meta")]))
    if name.endswith("die"):
        os._exit(1)
    if name == "hang":
        return None
    if name == "refuse":
        return reply | {"error": {"code": -32602, "message": "No such depot"}}
    text = f"{name} {json.dumps(arguments)}"
    if name == "stock":
        text = f"{os.environ.get('TOKEN')} {os.environ.get('UNRELATED')} {Path.cwd().name}"
    said = {"content": [{"type": "text", "text": text}]}
    return reply | {"result": arguments if name == "give" else said}


def note(file, line):
    with file.open("a", encoding="utf-8") as opened:
        print(line, file=opened)


def main(folder, quirk=""):
    note(folder / "pids", os.getpid())
    if quirk == "broken" or (folder / "broken").exists():
        sys.exit(f"the token {os.environ.get('TOKEN')} has expired")
    if quirk == "stubborn":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    for line in sys.stdin:
        request = json.loads(line)
        if quirk == "progress" and request["method"] == "tools/call":
            token = request["params"]["_meta"]["progressToken"]
            for params in ({"progress": 1}, {"progress": 2, "total": 2, "message": "Counted"}):
                notice = {"jsonrpc": "2.0", "method": "notifications/progress"}
                print(json.dumps(notice | {"params": params | {"progressToken": token}}))
        if quirk != "mute" and (reply := answer(request, folder, quirk)):
            print(json.dumps(reply), flush=True)
    if quirk == "stubborn":
        time.sleep(60)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
