"""Messages, tools as a model sees them, a model's errors, and helpers for plain workflows."""

from clickpen.llm.chain import UnsendableChain
from clickpen.llm.errors import ChainTooLong, ModelError, ModelRefused, ModelUnavailable
from clickpen.llm.hosted import HostedTool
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
from clickpen.llm.model import request_options, request_settings, stream_reasoning
from clickpen.llm.output import InvalidOutput, Schema, represent
from clickpen.llm.prices import Price
from clickpen.llm.tools import Tool, toolbox
from clickpen.llm.workflow import NoMajority, StageFailed, parallel, stage, vote
from clickpen.llm.wrapper import ModelWrapper

__all__ = [
    "Assistant",
    "ChainTooLong",
    "Document",
    "HostedTool",
    "Image",
    "InvalidOutput",
    "Message",
    "ModelError",
    "ModelRefused",
    "ModelUnavailable",
    "ModelWrapper",
    "Native",
    "NoMajority",
    "Price",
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
    "request_options",
    "request_settings",
    "stage",
    "stream_reasoning",
    "toolbox",
    "vote",
]
