"""From a model's name to a model. Nothing here does I/O or imports a provider's SDK."""

import os
from importlib import import_module
from typing import Any

from clickpen.llm.errors import ModelError
from clickpen.llm.model import Model

_SERVED = {
    "openai": ("responses", "OpenAIResponses"),
    "openai-chat": ("chat", "OpenAIChat"),
    "anthropic": ("messages", "Anthropic"),
    "ollama": ("ollama", "Ollama"),
}
_FORMS = ", ".join(f"{prefix}:NAME" for prefix in _SERVED) + (
    ", local, local:OWNER/REPO, local:OWNER/REPO/FILE.gguf or local:FILE.gguf"
)


def load_model(
    name: str | None = None,
    *,
    base_url: str | None = None,
    api_key: str | None = None,
    client: object = None,
    max_concurrent: int | None = None,
    fallback: Model | str | None = None,
    **options: Any,
) -> Model:
    """The model of this name. A missing extra, key or file is reported at its first use.

    Args:
        name: `openai:NAME`, `openai-chat:NAME`, `anthropic:NAME`, `ollama:NAME`, `local`,
            `local:OWNER/REPO`, `local:OWNER/REPO/FILE.gguf` or `local:FILE.gguf`. The default is
            `CLICKPEN_MODEL`, else `local`.
        base_url: The server to use in place of the provider's, such as `http://localhost:8000/v1`.
        api_key: The key to use in place of the provider's variable, such as `OPENAI_API_KEY`.
        client: Your own async client of the provider's SDK, in place of those two.
        max_concurrent: The most requests at once, among all who share the model.
        fallback: A model, or the name of one, to ask when this one is unavailable.
        **options: More fields for each request, such as `temperature`; `None` removes one. A model
            behind a server also takes `prefill` and `schema_prompt`, and a local one `prompt`,
            `context_size` and `threads`.
    """
    if name is None:
        name = os.environ.get("CLICKPEN_MODEL") or "local"
    if not isinstance(name, str):
        fix = "tools=[...]" if isinstance(name, list) else "load_model(name, client=...)"
        raise TypeError(
            f"a model's name is a string such as 'openai:NAME', not {type(name).__name__}"
            + f": pass that as {fix}" * (isinstance(name, list) or hasattr(name, "base_url"))
        )
    if "model" in options:
        raise ModelError("the model's name comes first, as in load_model('openai:NAME', ...)")
    if not isinstance(fallback, Model | None):
        fallback = load_model(fallback)
    options |= {"max_concurrent": max_concurrent, "fallback": fallback}
    provider, _, rest = name.partition(":")
    if provider in _SERVED and rest.strip():
        module, kind = _SERVED[provider]
        served = getattr(import_module(f"clickpen.llm.providers.{module}"), kind)
        model: Model = served(rest, base_url=base_url, api_key=api_key, client=client, **options)
        return model
    if name == "local" or (provider == "local" and rest.strip()):
        from clickpen.llm.local.model import DEFAULT, LocalModel

        if (base_url, api_key, client) != (None, None, None):
            raise ModelError(
                f"the model {name!r} is embedded and takes no base URL or key, and no client: "
                "to use a server, name the model openai-chat:NAME"
            )
        return LocalModel(rest or DEFAULT, **options)
    raise ModelError(f"unknown model {name!r}: use {_FORMS}")
