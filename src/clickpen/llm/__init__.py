"""Messages, tools as a model sees them, a model's errors, and helpers for plain workflows."""

from clickpen.llm.chain import UnsendableChain
from clickpen.llm.errors import ChainTooLong, ModelError, ModelRefused, ModelUnavailable
from clickpen.llm.messages import (
    Assistant,
    Document,
    Image,
    Message,
    Native,
    Reply,
    ToolCall,
    ToolResult,
    Usage,
    User,
)
from clickpen.llm.output import InvalidOutput, Schema, represent
from clickpen.llm.tools import Tool, toolbox
from clickpen.llm.workflow import NoMajority, StageFailed, parallel, stage, vote

__all__ = [
    "Assistant",
    "ChainTooLong",
    "Document",
    "Image",
    "InvalidOutput",
    "Message",
    "ModelError",
    "ModelRefused",
    "ModelUnavailable",
    "Native",
    "NoMajority",
    "Reply",
    "Schema",
    "StageFailed",
    "Tool",
    "ToolCall",
    "ToolResult",
    "UnsendableChain",
    "Usage",
    "User",
    "parallel",
    "represent",
    "stage",
    "toolbox",
    "vote",
]
