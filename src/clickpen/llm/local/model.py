"""A model that runs on this computer. Creating one does no I/O; `prepare` does the slow work."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from clickpen.llm.chain import Chain
from clickpen.llm.errors import ModelError, ModelUnavailable, missing_extra
from clickpen.llm.local.prompt import PROMPT, JsonReplyParser, Prompt, reply_schema
from clickpen.llm.messages import Reply
from clickpen.llm.model import Model, OnText, answered_by, request_settings
from clickpen.llm.output import Schema
from clickpen.llm.prices import Price
from clickpen.llm.providers.encoding import MediaSupport, PrefillJoiner, call_ids, normalize
from clickpen.llm.providers.openai_chat import CHAT, response_format, send_chat, tool_definition
from clickpen.llm.providers.schemas import Json
from clickpen.llm.providers.settings import (
    ToolChoice,
    advise_raising,
    checked_options,
    portable_choice,
    refuse_hosted,
)
from clickpen.llm.tools import Tool
from clickpen.threads import invoke

if TYPE_CHECKING:
    from clickpen.llm.local.server import LlamaServer

DEFAULT_SOURCE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
"""The model that the name `local` stands for."""

_DEFAULT_OPTIONS = {"temperature": 0, "max_tokens": 1024}
_TEXT_ONLY = MediaSupport()
_source_locks: dict[str, threading.Lock] = {}


class LocalModel(Model):
    """`local:SOURCE`, served by llama.cpp.

    Args:
        source: The path of a GGUF file, or `OWNER/REPO` or `OWNER/REPO/FILE.gguf` on the hub.
        prompt: The text that describes an output type, and that teaches tool calls if the chat
            template has none.
        context_size: The most tokens that a chain and its reply may take together.
        threads: The number of compute threads. The default is half of the processors, at most 8.
        schema_with_tools: True to ask for a type beside tools, in words and with no grammar.
        **options: More fields for each request. `temperature` is 0 and `max_tokens` 1024 if unset.
    """

    def __init__(
        self,
        source: str = DEFAULT_SOURCE,
        *,
        prompt: Prompt = PROMPT,
        context_size: int = 8192,
        threads: int | None = None,
        schema_with_tools: bool | None = None,
        max_concurrent: int | None = None,
        requests_per_minute: float | None = None,
        tokens_per_minute: float | None = None,
        fallback: Model | None = None,
        price: Price | None = None,
        **options: Any,
    ) -> None:
        super().__init__(
            max_concurrent=max_concurrent,
            requests_per_minute=requests_per_minute,
            tokens_per_minute=tokens_per_minute,
            fallback=fallback,
            price=price,
        )
        if not isinstance(prompt, Prompt):
            raise ModelError(
                "prompt must be a clickpen.llm.local.Prompt; a system prompt is a Chain's"
            )
        if not isinstance(context_size, int) or not 256 <= context_size <= 2**20:
            raise ModelError(f"context_size must be from 256 to {2**20}, not {context_size!r}")
        if threads is not None and (not isinstance(threads, int) or not 1 <= threads <= 512):
            raise ModelError(f"threads must be from 1 to 512, not {threads!r}")
        self.source, self.prompt = source, prompt
        self._context_size, self._threads = context_size, threads
        self._options = _DEFAULT_OPTIONS | checked_options(options, CHAT.reserved)
        self._schema_with_tools = bool(schema_with_tools)
        self._server: LlamaServer | None = None

    def prepare(self) -> None:
        """Download and convert the model and start its server, if not yet done. This blocks."""
        self._ensure_server()

    def _ensure_server(self) -> LlamaServer:
        if self._server and self._server.running:
            return self._server
        with _source_locks.setdefault(self.source, threading.Lock()):
            try:
                # These are imported only after a long download, so check for them first.
                for module in ("xllamacpp", "gguf", "openai"):
                    if find_spec(module) is None:
                        raise ModuleNotFoundError(name=module)
                from clickpen.llm.local.files import locate
                from clickpen.llm.local.server import default_threads, serve
            except ModuleNotFoundError as error:
                raise missing_extra("local", error) from None
            threads = self._threads or default_threads()
            self._server = serve(locate(self.source), self._context_size, threads)
            return self._server

    async def request(
        self, chain: Chain, tools: Sequence[Tool], schema: Schema | None, on_text: OnText
    ) -> Reply:
        # Normalize first, so that an image is refused before a download and the prompt gets text.
        messages = normalize(chain, _TEXT_ONLY, "the embedded model")
        refuse_hosted(tools, "the embedded model")
        settings = checked_options(request_settings(), CHAT.reserved)
        options, choice = self._options | settings, portable_choice(settings, tools)
        if isinstance(settings.get("tool_choice"), dict):
            raise ModelError("the embedded model would ignore this tool_choice: give a tool's name")
        joiner = PrefillJoiner(Chain(chain.system).add(*messages).prefill(chain.opening), on_text)
        server = self._server
        if server is None or not server.running:
            server = await invoke(self._ensure_server)
        try:
            reply = await self._send(
                server, joiner.chain, tools, schema, options, choice, joiner.relay
            )
            return answered_by(self._model_label(), joiner.trim(reply))
        except ModelUnavailable:
            if not await invoke(server.is_exiting):
                raise
        raise ModelUnavailable(
            f"the server of {self.source} stopped ({server.exit_reason()}): "
            "check that there is enough free memory, and try again"
        )

    def takes_schema_with_tools(self) -> bool:
        return self._schema_with_tools and self._fallback_takes_schema_with_tools()

    async def _send(
        self,
        server: LlamaServer,
        chain: Chain,
        tools: Sequence[Tool],
        schema: Schema | None,
        options: Json,
        choice: ToolChoice | None,
        on_text: OnText,
    ) -> Reply:
        send = partial(send_chat, server.endpoint, "local:model", _TEXT_ONLY)
        if schema:
            chain = self.prompt.asking(chain, schema)
            if not (tools and self._schema_with_tools):  # A grammar would rule out calls.
                options = options | response_format(schema)
        allowed = tools
        if isinstance(choice, Tool):  # llama.cpp takes no name as its `tool_choice`.
            allowed, choice, options = [choice], "required", options | {"tool_choice": "required"}
        if server.native_tools:
            definitions = [tool_definition(tool, exact=True) for tool in allowed]
            return await send(chain, definitions, options, on_text)
        rendered = self.prompt.render(chain, tools).prefill(chain.opening)
        if not tools:
            return await send(rendered, (), options, on_text)
        if chain.opening:
            raise ModelError(
                f"{self.source} writes JSON when it has tools, so it cannot continue a prefill: "
                "drop one or the other"
            )

        parser = JsonReplyParser()

        def on_json(piece: str) -> None:
            if (text := parser.add(piece)) and on_text:
                on_text(text)

        form = reply_schema(() if choice == "none" else allowed, may_answer=choice != "required")
        options = options | response_format(Schema("reply", form))
        return parser.reply(await send(rendered, (), options, on_json), call_ids(chain))

    def _model_label(self) -> str:
        return "local" if self.source == DEFAULT_SOURCE else f"local:{self.source}"

    def _length_advice(self) -> str:
        return advise_raising("max_tokens", self._model_label())

    def __repr__(self) -> str:
        return f"LocalModel({self.source!r})"
