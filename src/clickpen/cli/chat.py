"""`clickpen chat`: each line of input is a message, sent once the turn before it has ended.

Answers are read from the conversation's stream, not from replies, so one is shown even if its
message came from another process, or from this command before it was killed.
"""

from typing import Any

from clickpen.cli.attendant import Attendant
from clickpen.cli.conduct import Sitting
from clickpen.cli.jobs import Job
from clickpen.cli.report import Report, as_text, say, trouble
from clickpen.cli.stores import refusals, visit
from clickpen.cli.viewing import chain_in
from clickpen.core.updates import Emitted, Update
from clickpen.flows.conversation import Answered
from clickpen.llm.text import escape_controls, transcript

RECAP = 6  # messages that a terminal is shown of a conversation that is continued


def talk(job: Job, sitting: Sitting) -> Report:
    display, keyboard = sitting.display, sitting.keyboard
    display.states = False
    turns: list[dict[str, Any]] = []

    def show(update: Update) -> None:
        match update:
            case Emitted(Answered(messages, output, error), ()):
                display.finish()
                problem = error and trouble(error)
                turns.append({"messages": messages, "output": output, "error": problem})
                if problem:
                    say(problem)
                elif not sitting.as_json and (text := display.unseen(as_text(output))) is not None:
                    text = escape_controls(text) if display.out.isatty() else text
                    print(text, file=display.out, flush=True)
            case _:
                display.show(update)

    async def work(attendant: Attendant) -> Report:
        lines = 0
        while standing := await attendant.until("idle", "waiting"):
            if standing.status == "waiting":
                if not keyboard.is_terminal:
                    say(f"the input is sent up to line {lines}, and no further")
                return sitting.waiting(standing, turns)
            line = await attendant.unless_ended(keyboard.line("you> "))
            if line is None and not attendant.has_ended:
                return leave()
            lines += 1
            if line and line.strip():
                with refusals():
                    await attendant.ref.cast(line)
        ended = "the conversation has ended" + ": use a new --id" * (sitting.store is not None)
        return Report(turns, status="failed", error=ended)

    def leave() -> Report:
        if keyboard.is_terminal and sitting.store is not None:
            say(f"the conversation is stored. To continue it, {sitting.how}")
        if keyboard.is_terminal or not (failed := sum(bool(each["error"]) for each in turns)):
            return Report(turns)
        return Report(turns, status="failed", error=f"{failed} of {len(turns)} turns failed")

    sitting.open(job)
    if keyboard.is_terminal:
        if sitting.store is not None and sitting.found:
            chain = chain_in(visit(sitting.store, lambda store: store.dump(sitting.id))[sitting.id])
            if chain:
                print(transcript(None, list(chain)[-RECAP:]))
        say("Ctrl-D leaves")
    else:
        sitting.how += ", without the input that it has sent"
    return sitting.hold(job, work, show)
