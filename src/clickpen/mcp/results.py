"""What a model gets of an MCP tool's result: its text, and the files that providers take."""

import json
from base64 import b64decode
from contextlib import suppress

from mcp import types

from clickpen.functions import to_text
from clickpen.llm.messages import Document, Image
from clickpen.llm.providers.encoding import IMAGE_TYPES, PDF
from clickpen.llm.text import attachment_label, unshown_label
from clickpen.llm.tools import ToolReturn


def read_result(result: types.CallToolResult) -> ToolReturn:
    """Return a result's text, which has a line for each binary block, and the blocks to attach."""
    parts, files = [], []
    for block in result.content:
        if not result.is_error and (file := _attachment(block)):
            files.append(file)
            if isinstance(block, types.EmbeddedResource):
                parts.append(f"[{block.resource.uri}]")
            parts.append(attachment_label(file))
        else:
            parts.append(_block_text(block))
    texts = [block.text for block in result.content if isinstance(block, types.TextContent)]
    if result.structured_content is not None and not _repeats(result.structured_content, texts):
        parts.append(to_text(result.structured_content))
    return ToolReturn("\n".join(parts), files)


def _repeats(data: object, texts: list[str]) -> bool:
    """Return True if the texts hold this data. The SDK wraps other than objects in `result`."""
    values: list[object] = [*texts]
    for index, text in enumerate(texts):
        with suppress(ValueError, RecursionError):
            values[index] = json.loads(text)
    forms = [texts, values, *texts, *values]
    return bool(texts) and any(data in (form, {"result": form}) for form in forms)


def _attachment(block: types.ContentBlock) -> Image | Document | None:
    """Return a block as a file, unless it is one that no provider takes."""
    match block:
        case types.ImageContent(data=data, mime_type=str(media_type)):
            name = ""
        case types.EmbeddedResource(
            resource=types.BlobResourceContents(blob=data, mime_type=str(media_type), uri=uri)
        ):
            name = uri.rpartition("/")[2]
        case _:
            return None
    media_type = media_type.partition(";")[0].strip().lower()
    if media_type not in (*IMAGE_TYPES, *PDF):
        return None
    kind = Document if media_type in PDF else Image
    try:
        return kind(b64decode(data), media_type, name, optional=True)
    except ValueError:  # The data is empty, too large or not base64.
        return None


def _block_text(block: types.ContentBlock) -> str:
    match block:
        case types.TextContent(text=text):
            return text
        case types.ResourceLink(uri=uri, name=name, description=description):
            link = f"[a link to {name}: {uri}]"
            return f"{link} {description}" if description else link
        case types.EmbeddedResource(resource=types.TextResourceContents(uri=uri, text=text)):
            return f"[{uri}]\n{text}"
        case types.EmbeddedResource(resource=types.BlobResourceContents() as file):
            return _describe_binary(f"{file.uri}, {file.mime_type or 'a file'}", file.blob)
        case types.ImageContent() | types.AudioContent():
            return _describe_binary(block.mime_type, block.data)
    return f"[{block.type}: not shown]"


def _describe_binary(label: str, base64: str) -> str:
    return unshown_label(label, len(base64.rstrip("=")) * 3 // 4)
