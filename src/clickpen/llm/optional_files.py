"""Takes the files that a request can do without out of a chain, once a model has refused it.

Only a server knows whether its model reads images, so the files are always sent first.
"""

from dataclasses import replace

from clickpen.llm.chain import Chain
from clickpen.llm.messages import Document, Image, ToolResult, User
from clickpen.llm.text import attachment_label, unshown_label


def with_fewer_files(chain: Chain) -> Chain | None:
    """Return the chain with a line for each spare document, or else image. None means it has none.

    A tool's file is spare if it is `optional`, or if the user has spoken since. Documents go first,
    because many models take images and no documents.
    """
    for kind in Document, Image:
        messages, is_old, changed = list(chain), False, False
        for index, message in reversed(list(enumerate(messages))):
            if isinstance(message, User):
                is_old = is_old or not message.note
            elif isinstance(message, ToolResult):
                for file in message.attachments:
                    if isinstance(file, kind) and (is_old or file.optional):
                        message = messages[index] = _without(message, file)
                        changed = True
        if changed:
            return replace(chain, messages=chain.messages[:0]).add(*messages).prefill(chain.opening)
    return None


def _without(result: ToolResult, file: Image | Document) -> ToolResult:
    label, text = attachment_label(file), result.text
    line = f"[{file.name or file.url}: not shown, as it is not text]"
    if file.data:
        line = unshown_label(", ".join(filter(None, [file.name, file.media_type])), len(file.data))
    text = text.replace(label, line, 1) if label in text else f"{text}\n{line}".lstrip()
    others = tuple(item for item in result.attachments if item is not file)
    return replace(result, text=text, attachments=others)
