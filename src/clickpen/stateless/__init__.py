"""Agents as immutable values: `set`, `plan`, `run` and `cmd` each return a new agent.

An agent needs no runtime. To keep an agent running in one, wrap it in the `Server` machine.
"""

from clickpen.injection import State
from clickpen.stateless.actions import Instruction, action
from clickpen.stateless.agent import Agent, Run, chain, one
from clickpen.stateless.directives import Deregister, Directive, Enqueue, Register, Spawn, Stop
from clickpen.stateless.errors import AgentError
from clickpen.stateless.server import Command, GetAgent, Pause, Resume, Server

__all__ = [
    "Agent",
    "AgentError",
    "Command",
    "Deregister",
    "Directive",
    "Enqueue",
    "GetAgent",
    "Instruction",
    "Pause",
    "Register",
    "Resume",
    "Run",
    "Server",
    "Spawn",
    "State",
    "Stop",
    "action",
    "chain",
    "one",
]
