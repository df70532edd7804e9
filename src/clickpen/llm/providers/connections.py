"""The HTTP connections that the models on one event loop share.

httpx walks all of a pool's connections and waiting requests whenever a request starts or ends. So
the connections are split among small pools, and requests wait here and never inside a pool.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any
from weakref import WeakKeyDictionary

import httpx2

from clickpen.llm.concurrency import ConcurrencyLimit
from clickpen.llm.providers.http_model import MAX_CONNECTIONS

POOL_SIZE = 20
_KEPT_POOLS = 5
_SPARE_SECONDS = 5  # A further pool is closed once it has been unused for this long, or all are.


@dataclass(eq=False)
class Pool:
    http: httpx2.AsyncClient
    requests: int = 0
    last_used: float = 0
    sdk_clients: WeakKeyDictionary[object, Any] = field(default_factory=WeakKeyDictionary)


class _Pools:
    def __init__(self, sdk: Any, direct: bool) -> None:
        self._sdk, self._trust_env = sdk, not direct
        self._tls = httpx2.create_ssl_context(trust_env=not direct)  # It is slow to make.
        self._limit = ConcurrencyLimit(MAX_CONNECTIONS)
        self._pools: list[Pool] = []

    @asynccontextmanager
    async def borrow(self) -> AsyncIterator[Pool]:
        async with self._limit:
            pool = next((p for p in self._pools if p.requests < POOL_SIZE), None) or self._add()
            pool.requests += 1
            try:
                yield pool
            finally:
                pool.requests, pool.last_used = pool.requests - 1, time.monotonic()
                while len(self._pools) > _KEPT_POOLS and self._is_spare(self._pools[-1]):
                    await self._pools.pop().http.aclose()

    def _is_spare(self, pool: Pool) -> bool:
        if not pool.requests and time.monotonic() > pool.last_used + _SPARE_SECONDS:
            return True
        return not any(each.requests for each in self._pools)

    def _add(self) -> Pool:
        http = self._sdk.DefaultAsyncHttpxClient(
            trust_env=self._trust_env,
            verify=self._tls,
            cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])),  # Many keys share a pool.
            limits=httpx2.Limits(max_connections=POOL_SIZE, max_keepalive_connections=POOL_SIZE),
        )
        self._pools.append(pool := Pool(http))
        return pool

    async def close(self) -> None:
        while self._pools:
            await self._pools.pop().http.aclose()


# Connections belong to an event loop, and asyncio's only shutdown hook is that it closes open async
# generators. So a generator owns each loop's pools.
_Key = tuple[asyncio.AbstractEventLoop, object, bool]
_by_loop: dict[_Key, tuple[_Pools, AsyncGenerator[None]]] = {}


async def pools(sdk: Any, direct: bool) -> _Pools:
    """Return this loop's pools. `direct` ones never use a proxy."""
    key = asyncio.get_running_loop(), sdk, direct
    if key not in _by_loop:
        _by_loop[key] = _Pools(sdk, direct), (closer := _close_at_shutdown(key))
        await anext(closer)
    return _by_loop[key][0]


async def _close_at_shutdown(key: _Key) -> AsyncGenerator[None]:
    try:
        yield
    finally:
        await _by_loop.pop(key)[0].close()
