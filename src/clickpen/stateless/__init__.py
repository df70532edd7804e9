"""Agents as immutable values: `set`, `plan`, `run` and `cmd` each return a new one.

No runtime is needed. `Server` is the machine that gives such an agent a life in one.
"""

from clickpen.functions import State
from clickpen.stateless.actions import Instruction, action
from clickpen.stateless.agent import Agent
from clickpen.stateless.directives import Deregister, Directive, Enqueue, Register, Spawn, Stop
from clickpen.stateless.errors import AgentError
from clickpen.stateless.messages import Command, GetAgent, Pause, Resume
from clickpen.stateless.runners import Run, chain, one
from clickpen.stateless.server import Server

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
