"""Validate, transform and enrich a record into JSON, XML or YAML: as a value, then on a server."""

import asyncio
import json
from typing import Any, Literal
from xml.etree import ElementTree

from pydantic import BaseModel, Field

from clickpen import Context, Runtime
from clickpen.stateless import Agent, AgentError, Command, Pause, Resume, Server, State


class Person(BaseModel):
    name: str = Field(min_length=1)
    email: str = Field(pattern=r"^[^@\s]+@[^@\s]+$")


class Job(BaseModel):
    format: Literal["json", "xml", "yaml"] = "json"
    output: str | None = None


def validate(record: Person) -> dict[str, Any]:
    """Accept a record. Its annotation does the work."""
    return {"record": record}


def transform(record: Person) -> dict[str, Any]:
    """Tidy the name and the address."""
    name = " ".join(record.name.split()).title()
    return {"record": {"name": name, "email": record.email.lower()}}


def enrich(record: dict[str, str], source: Context[str]) -> dict[str, Any]:
    """Add what can be worked out, and where the record came from."""
    return {"record": record | {"domain": record["email"].partition("@")[2], "source": source}}


def render(record: dict[str, str], job: State[Job]) -> dict[str, str]:
    """Write the record in the job's format."""
    match job.format:
        case "json":
            return {"output": json.dumps(record)}
        case "yaml":  # a JSON string is a YAML scalar, so "no" and "a: b" stay text
            lines = (
                f"{key}: {json.dumps(text, ensure_ascii=False)}" for key, text in record.items()
            )
            return {"output": "\n".join(lines)}
        case "xml":
            root = ElementTree.Element("record")
            for key, text in record.items():
                ElementTree.SubElement(root, key).text = text
            return {"output": ElementTree.tostring(root, encoding="unicode")}


class Pipeline(Agent[Job], actions=[validate, transform, enrich, render]):
    """Turns raw records into documents."""


def steps(record: dict[str, str]) -> list[Any]:
    return [(validate, {"record": record}), transform, enrich, render]


RECORD = {"name": "  pens  & ink ", "email": "Sales@Example.com"}


async def as_a_value() -> None:
    new = Pipeline("pipeline")
    planned = new.plan(steps(RECORD), context="signup")
    print("pending:", ", ".join(instruction.action for instruction in planned.pending))
    done, _ = await planned.run()
    print(done.state["output"])
    print("the first agent still has:", new.state)
    try:
        await new.cmd(steps({"name": "Pens", "email": "nowhere"}), context="signup")
    except AgentError as error:
        print(error)


async def on_a_server() -> None:
    async with Runtime() as runtime:
        server = await runtime.spawn(Server(Pipeline("pipeline")), context="import")
        await server.call(Pause())
        commands = [Command(steps(RECORD), state={"format": format}) for format in ("xml", "yaml")]
        replies = asyncio.gather(*(server.call(command) for command in commands))
        print("the server is", server.state)
        await server.call(Resume())
        for agent in await replies:
            print(agent.state["output"])
        print("the server is", server.state)


if __name__ == "__main__":
    asyncio.run(as_a_value())
    asyncio.run(on_a_server())
