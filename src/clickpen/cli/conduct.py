"""One run under the command: start it, show it, and report how it ended.

Standard output gets the result and nothing else, so whatever the user's own code prints goes to
standard error. Exit status: 0 done, 1 failed, 2 wrong usage, 130 interrupted.
"""

import asyncio
import contextlib
import json
import os
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from clickpen.cli.display import Display, one_line
from clickpen.cli.loading import WrongUsage
from clickpen.core.errors import Crashed, Failure, explain
from clickpen.core.machine import AnyMachine, HasOutput
from clickpen.flows.protocol import TurnLimit
from clickpen.llm.errors import ModelError
from clickpen.llm.reading import harmless
from clickpen.runtime.runtime import Runtime
from clickpen.threads import DaemonThreads


@dataclass(frozen=True)
class Job:
    machine: AnyMachine
    input: Any
    context: Any = None


def conduct(prepare: Callable[[], Job], id: str | None, as_json: bool) -> int:
    """Run the job that `prepare` makes, print its result or error, and give the exit status."""
    id = os.urandom(16).hex() if id is None else id
    display, status = Display(), 0
    output = problem = None
    try:
        with contextlib.redirect_stdout(sys.stderr):
            try:
                output = asyncio.run(_follow(prepare(), id, display))
            finally:
                display.finish()
    except KeyboardInterrupt:
        status, problem = 130, "interrupted"
    except WrongUsage as error:
        status, problem = 2, str(error)
    except Exception as error:
        status, problem = 1, _report(error)
    if problem is not None:
        print(f"clickpen: {one_line(problem)}", file=sys.stderr)
    if as_json:
        report = {"id": id, "status": "failed" if status else "done"}
        print(json.dumps(report | {"output": _jsonable(output), "error": problem}))
    elif output is not None:
        _print(output, display)
    return status


async def _follow(job: Job, id: str, display: Display) -> Any:
    # So that a tool which hangs in asyncio.to_thread cannot keep the command from exiting.
    asyncio.get_running_loop().set_default_executor(DaemonThreads())
    async with Runtime() as runtime:
        try:
            ref = await runtime.spawn(job.machine, job.input, id=id, context=job.context)
        except (TypeError, ValueError) as error:
            raise error if isinstance(error, Failure) else WrongUsage(str(error)) from None
        async for update in ref.stream():
            display.show(update)
        result = await ref.result()
    return result.output if isinstance(result, HasOutput) else result


def _report(error: Exception) -> str:
    """One line for the error. A bug in the user's own machine gets its traceback before that."""
    root = error.error if isinstance(error, Crashed) else error
    if isinstance(root, TurnLimit):
        return f"{root}: allow more with --max-turns, or max_turns= in code"
    if isinstance(root, ModelError):
        return str(root)
    if isinstance(error, Crashed):
        headline, _, rest = str(error).partition("\n")
        cause = error.__cause__
        if cause is not None:
            print(harmless("".join(traceback.format_exception(cause))), end="", file=sys.stderr)
        print(harmless(rest), file=sys.stderr)
        return headline
    return explain(error)


def _jsonable(value: Any) -> Any:
    from pydantic_core import to_jsonable_python

    if isinstance(value, str):
        return value
    return to_jsonable_python(value, bytes_mode="base64", inf_nan_mode="null", fallback=list)


def _print(output: Any, display: Display) -> None:
    text = output if isinstance(output, str) else json.dumps(_jsonable(output), ensure_ascii=False)
    if not sys.stdout.isatty():
        print(text)
    elif not display.ends_with(text):
        print(harmless(text))
