"""An agent's life as a table: two enums and a dict, with no event loop.

python examples/agent_table.py
clickpen graph examples/agent_table.py:table
"""

from enum import Enum, auto

from clickpen import InvalidTransition, Table, diagram


class State(Enum):
    IDLE = auto()
    LISTENING = auto()
    PROCESSING = auto()
    RESPONDING = auto()
    ERROR = auto()
    SLEEPING = auto()  # someone forgot to wire this one up


class Event(Enum):
    USER_INPUT = auto()
    COMPLETE = auto()
    ERROR = auto()
    RESET = auto()


table = Table(
    {
        (State.IDLE, Event.USER_INPUT): State.LISTENING,
        (State.LISTENING, Event.USER_INPUT): State.PROCESSING,
        (State.PROCESSING, Event.COMPLETE): State.RESPONDING,
        (State.PROCESSING, Event.ERROR): State.ERROR,
        (State.RESPONDING, Event.COMPLETE): State.IDLE,
        (State.ERROR, Event.RESET): State.IDLE,
    },
    initial=State.IDLE,
)


def turn(title: str, *events: Event) -> None:
    print(title)
    agent = table.start()
    for event in events:
        try:
            print(f"  {agent.state.name} + {event.name} -> {agent.transition(event).name}")
        except InvalidTransition as error:
            print(f"  refused: {error}")


def main() -> None:
    to_processing = Event.USER_INPUT, Event.USER_INPUT
    turn("A turn that goes well:", *to_processing, Event.COMPLETE, Event.COMPLETE)
    turn("A turn that fails:", *to_processing, Event.ERROR, Event.USER_INPUT, Event.RESET)
    print("Unreachable:", *(state.name for state in table.unreachable))
    print()
    print(diagram(table), end="")


if __name__ == "__main__":
    main()
