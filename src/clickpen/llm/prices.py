"""What a request costs: by the model's own `Price`, or else by the tables of genai-prices.

The tables ship with that package, so nothing here uses the network. They are imported only when a
provider's model is first priced. A cost that is not known is None, and is never zero.
"""

import math
from dataclasses import KW_ONLY, dataclass, replace
from datetime import UTC, datetime
from functools import cache, lru_cache
from typing import Any

from clickpen.llm.errors import ModelError
from clickpen.llm.messages import Reply, Usage

_FREE_PROVIDERS = ("local", "ollama")


@dataclass(frozen=True, slots=True)
class Price:
    """Dollars per million tokens: `load_model(name, price=Price(input=2.5, output=10))`.

    Tokens that are read from the cache or written to it cost the same as other input, unless
    `cached` or `cache_write` is given.
    """

    input: float
    output: float
    _: KW_ONLY
    cached: float | None = None
    cache_write: float | None = None

    def __post_init__(self) -> None:
        for name in ("input", "output", "cached", "cache_write"):
            rate = getattr(self, name)
            if rate is None and name.startswith("cache"):
                continue
            if not isinstance(rate, int | float) or not 0 <= rate < math.inf:
                raise ValueError(
                    f"a Price's {name} is the dollars for a million tokens, "
                    f"as an int or float from 0, not {rate!r}"
                )


def priced(reply: Reply, model: Any, hour_writes: int = 0) -> Reply:
    """Return the reply with its cost in `usage.dollars`, unless that is set or cannot be known.

    `hour_writes` is the part of the cache writes that is kept for an hour, which costs more.
    """
    usage = reply.usage
    if usage.dollars is not None or (dollars := _cost(usage, model, hour_writes)) is None:
        return reply
    tokens = usage.input_tokens, usage.output_tokens, usage.cached_tokens, usage.cache_write_tokens
    usage = Usage(usage.requests, *tokens, dollars, usage.models)
    if type(reply) is Reply:  # `replace` takes longer than all the rest.
        return Reply(reply.message, usage, reply.finish)
    return replace(reply, usage=usage)


def require_price(model: Any) -> None:
    """Raise `ModelError` unless the model, and each of its fallbacks, has a price."""
    pending, seen = [model], set()
    while pending:
        if id(model := pending.pop()) in seen:
            continue
        seen.add(id(model))
        if model.fallback is not None:
            pending.append(model.fallback)
        label = model._model_label()
        provider, _, name = label.partition(":")
        if getattr(model, "_price", None) is not None:
            continue
        if wrapped := _wrapped_models(model):
            pending += wrapped
        elif provider not in _FREE_PROVIDERS and not (
            name and _listed_rates(_base_url(model), name)
        ):
            raise ModelError(_no_price_message(label, name))


def format_dollars(dollars: float) -> str:
    """Return an amount in cents, or in up to six decimals if it is less than a dollar."""
    whole, _, fraction = f"{dollars:,.{6 if dollars < 1 else 2}f}".partition(".")
    return f"${whole}.{fraction.rstrip('0'):0<2}"


def _wrapped_models(model: Any) -> list[Any]:
    """Return the models that a wrapper holds, whose replies come with their cost."""
    held = (value for name, value in vars(model).items() if name != "fallback")
    each = (item for v in held for item in (v if isinstance(v, list | tuple) else [v]))
    return [item for item in each if hasattr(type(item), "_model_label")]


def _no_price_message(label: str, name: str) -> str:
    price = "price=Price(input=..., output=...)"
    fix = f"write load_model({label!r}, {price})" if name else f"make it with {price}"
    fix += ", in dollars per million tokens, with Price from clickpen.llm"
    if name and _tables() is None:
        fix = f"run pip install genai-prices, or {fix}"
    return f"a budget in dollars needs a price for {label}: {fix}"


def _cost(usage: Usage, model: Any, hour_writes: int) -> float | None:
    if (price := getattr(model, "_price", None)) is not None:
        return _total(usage, price.input, price.output, price.cached, price.cache_write)
    provider, _, name = model._model_label().partition(":")
    if provider in _FREE_PROVIDERS:
        return 0.0
    if not name:
        return None
    url = _base_url(model)
    # The model that answered comes first, since the name that was asked for may be an alias.
    for candidate in (*usage.models, name):
        if rates := _listed_rates(url, candidate.removeprefix(f"{provider}:")):
            size = usage.input_tokens
            per_million = [_at_size(rates.get(key), size) for key in _RATE_KEYS]
            if (dollars := _total(usage, *per_million)) is None:
                return None
            if hour_writes and (hourly := _at_size(rates.get("cache_write_1h_mtok"), size)):
                counted = per_million[3] or per_million[0] or 0  # the rate that `_total` used
                dollars += hour_writes * (hourly - counted) / 1_000_000
            return dollars + (_at_size(rates.get("requests_kcount"), size) or 0) / 1000
    return None


_RATE_KEYS = ("input_mtok", "output_mtok", "cache_read_mtok", "cache_write_mtok")


def _total(usage: Usage, *per_million: float | None) -> float | None:
    input, output, cached, cache_write = per_million
    if not usage.tokens and (input or output):
        return None  # The server reported no usage, which does not make the request free.
    input, output = input or 0, output or 0
    fresh = max(0, usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens)
    return (
        fresh * input
        + usage.cached_tokens * (input if cached is None else cached)
        + usage.cache_write_tokens * (input if cache_write is None else cache_write)
        + usage.output_tokens * output
    ) / 1_000_000


def _at_size(rate: Any, input_tokens: int) -> float | None:
    """Return a listed rate. The tier that a request's input reaches applies to all its tokens."""
    if rate is None:
        return None
    if (tiers := getattr(rate, "tiers", None)) is not None:
        rate = next((t.price for t in reversed(tiers) if input_tokens > t.start), rate.base)
    return float(rate)


def _base_url(model: Any) -> str:
    if not hasattr(model, "_default_url"):
        return ""
    return str(getattr(model._client, "base_url", None) or model._base_url or model._default_url())


def _listed_rates(url: str, name: str) -> dict[str, Any] | None:
    """Return a model's rates at this moment. `calc_price` is not used, as it takes 200 µs."""
    if (tables := _tables()) is None:
        return None
    if (listing := _find(url, name, tables.get_snapshot().timestamp)) is None:
        return None
    rates: dict[str, Any] = vars(listing.get_prices(datetime.now(UTC)))
    if rates.get("input_mtok") is not None:
        return rates
    # The tables have no rates both for free models and for routers, such as openrouter/auto.
    return {"input_mtok": 0} if listing.id.endswith(":free") else None


@lru_cache(maxsize=256)
def _find(url: str, name: str, tables_loaded_at: datetime) -> Any:
    """Return a model's listing with the provider at `url`, or by its name if that is not known."""
    snapshot = _tables().get_snapshot()
    try:
        provider = snapshot.find_provider(None, None, url)
    except LookupError:
        provider = None
    # With this id, genai-prices reads a gateway's PROVIDER/NAME as well as a bare name.
    provider_id = None if provider else "litellm"
    try:
        return snapshot.find_provider_model(name, provider, provider_id, None)[1]
    except LookupError:
        return None


@cache
def _tables() -> Any:
    """Return the module that holds the tables, or None if genai-prices is not installed."""
    try:
        from genai_prices import data_snapshot
    except ModuleNotFoundError:
        return None
    data_snapshot.get_snapshot()
    return data_snapshot
