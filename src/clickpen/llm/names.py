"""Resolves a model's name to a model. Nothing here does I/O or imports a provider's SDK."""

import os
from importlib import import_module
from typing import Any

from clickpen.llm.errors import ModelError
from clickpen.llm.model import Model
from clickpen.llm.prices import Price

_PROVIDERS = {
    "openai": ("openai_responses", "OpenAIResponses"),
    "openai-chat": ("openai_chat", "OpenAIChat"),
    "anthropic": ("anthropic", "Anthropic"),
    "ollama": ("ollama", "Ollama"),
}
_FORMS = ", ".join(f"{prefix}:NAME" for prefix in _PROVIDERS) + (
    ", local, local:OWNER/REPO, local:OWNER/REPO/FILE.gguf or local:FILE.gguf"
)


def load_model(
    name: str | None = None,
    *,
    base_url: str | None = None,
    api_key: str | None = None,
    client: object = None,
    max_concurrent: int | None = None,
    requests_per_minute: float | None = None,
    tokens_per_minute: float | None = None,
    fallback: Model | str | None = None,
    price: Price | None = None,
    schema_with_tools: bool | None = None,
    **options: Any,
) -> Model:
    """Return the model with this name. A missing extra, key or file is reported at first use.

    Args:
        name: `openai:NAME`, `openai-chat:NAME`, `anthropic:NAME`, `ollama:NAME`, `local`,
            `local:OWNER/REPO`, `local:OWNER/REPO/FILE.gguf` or `local:FILE.gguf`. The default is
            `CLICKPEN_MODEL`, else `local`.
        base_url: The server to use in place of the provider's, such as `http://localhost:8000/v1`.
        api_key: The key to use in place of the provider's variable, such as `OPENAI_API_KEY`.
        client: Your own async client of the provider's SDK, in place of `base_url` and `api_key`.
        max_concurrent: The most requests in flight at once, across all users of the model.
        requests_per_minute: Requests are evenly spaced to keep within this.
        tokens_per_minute: The most input and output tokens in any minute.
        fallback: A model, or a model's name, to ask when this one is unavailable.
        price: What the model charges, in place of its listed price.
        schema_with_tools: Whether the server can answer a request that has both a schema and
            tools with either calls or the typed answer. The default depends on the provider.
        **options: More fields for each request, such as `temperature`; `None` removes a field. A
            model behind a server also takes `prefill` and `schema_prompt`, and a local model takes
            `prompt`, `context_size` and `threads`.
    """
    if name is None:
        name = os.environ.get("CLICKPEN_MODEL") or "local"
    if not isinstance(name, str):
        problem = f"a model's name is a string such as 'openai:NAME', not {type(name).__name__}"
        if isinstance(name, list):
            problem += ": pass that as tools=[...]"
        elif hasattr(name, "base_url"):
            problem += ": pass that as load_model(name, client=...)"
        raise TypeError(problem)
    if "model" in options:
        raise ModelError("the model's name comes first, as in load_model('openai:NAME', ...)")
    if not isinstance(fallback, Model | None):
        fallback = load_model(fallback)
    if not isinstance(schema_with_tools, bool | None):
        raise ModelError(f"schema_with_tools is True or False, not {schema_with_tools!r:.60}")
    options |= {"max_concurrent": max_concurrent, "fallback": fallback, "price": price}
    options |= {"requests_per_minute": requests_per_minute, "tokens_per_minute": tokens_per_minute}
    options["schema_with_tools"] = schema_with_tools
    provider, _, rest = name.partition(":")
    if provider in _PROVIDERS and rest.strip():
        module, class_name = _PROVIDERS[provider]
        cls = getattr(import_module(f"clickpen.llm.providers.{module}"), class_name)
        model: Model = cls(rest, base_url=base_url, api_key=api_key, client=client, **options)
        return model
    if name == "local" or (provider == "local" and rest.strip()):
        from clickpen.llm.local.model import DEFAULT_SOURCE, LocalModel

        if (base_url, api_key, client) != (None, None, None):
            raise ModelError(
                f"the model {name!r} is embedded and takes no base URL or key, and no client: "
                "to use a server, name the model openai-chat:NAME"
            )
        return LocalModel(rest or DEFAULT_SOURCE, **options)
    raise ModelError(f"unknown model {name!r}: use {_FORMS}")
