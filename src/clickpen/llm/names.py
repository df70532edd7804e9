"""From a model's name to a model. Nothing here does I/O or imports a provider's SDK."""

import os
from typing import Any

from clickpen.llm.errors import ModelError
from clickpen.llm.model import Model

_FORMS = "openai-chat:NAME, local, local:OWNER/REPO, local:OWNER/REPO/FILE.gguf or local:FILE.gguf"


def load_model(
    name: str | None = None,
    *,
    base_url: str | None = None,
    api_key: str | None = None,
    **options: Any,
) -> Model:
    """The model of this name. A missing extra, key or file is reported at its first use.

    Args:
        name: `openai-chat:NAME`, `local`, `local:OWNER/REPO`, `local:OWNER/REPO/FILE.gguf` or
            `local:FILE.gguf`. The default is `CLICKPEN_MODEL`, else `local`.
        base_url: The server to use in place of OpenAI's, such as `http://localhost:8000/v1`.
        api_key: The key to use in place of `OPENAI_API_KEY`.
        **options: More fields for each request, such as `temperature`. A local model also takes
            `prompt`, `context_size` and `threads`.
    """
    if name is None:
        name = os.environ.get("CLICKPEN_MODEL") or "local"
    if not isinstance(name, str):
        raise TypeError(f"a model's name is a string, not {type(name).__name__}")
    provider, _, rest = name.partition(":")
    if provider == "openai-chat" and rest.strip():
        from clickpen.llm.openai_chat import OpenAIChat

        return OpenAIChat(rest, base_url=base_url, api_key=api_key, **options)
    if name == "local" or (provider == "local" and rest.strip()):
        from clickpen.llm.local import DEFAULT, LocalModel

        if base_url is not None or api_key is not None:
            raise ModelError(
                f"the model {name!r} is embedded and takes no base URL or key: "
                "to use a server, name the model openai-chat:NAME"
            )
        return LocalModel(rest or DEFAULT, **options)
    raise ModelError(f"unknown model {name!r}: use {_FORMS}")
