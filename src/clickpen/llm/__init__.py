"""Messages, tools as a model sees them, a model's errors, and helpers for plain workflows."""

from typing import TYPE_CHECKING

from clickpen.lazy import lazy_exports

if TYPE_CHECKING:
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
else:
    __getattr__ = lazy_exports(
        __name__, ".errors", ".messages", ".chain", ".output", ".tools", ".workflow"
    )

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
