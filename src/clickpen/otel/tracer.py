"""What `clickpen.tracing` is given: the spans of model calls and tools, and a family's trail."""

from collections.abc import Sequence

from opentelemetry.trace import SpanKind, TracerProvider

from clickpen.core.family import Family
from clickpen.functions import to_text
from clickpen.llm.chain import Chain
from clickpen.llm.messages import Reply, ToolCall
from clickpen.llm.model import Model, OnText
from clickpen.llm.output import Schema
from clickpen.llm.tools import Tool
from clickpen.otel import genai
from clickpen.otel.spans import Spans, encodable
from clickpen.otel.trail import WORK, Trail


class Tracer:
    def __init__(self, provider: TracerProvider | None, content: bool) -> None:
        self._spans = Spans(provider, content)

    def trail(self, family: Family, origin: str | None) -> Trail:
        return Trail(self._spans, family, origin)

    async def request(
        self,
        model: Model,
        chain: Chain,
        tools: Sequence[Tool],
        schema: Schema | None,
        on_text: OnText,
    ) -> Reply:
        spans, about = self._spans, genai.of_model(model)
        about |= {"gen_ai.operation.name": "chat", "gen_ai.output.type": schema and "json"}
        name = f"chat {about['gen_ai.request.model']}"
        started = spans.start(name, None, WORK.get().attributes | about, SpanKind.CLIENT)
        with spans.around(started) as span:
            if content := spans.content and span.is_recording():
                span.set_attributes(genai.of_chain(chain))
            reply = await model.request(chain, tools, schema, on_text)
            span.set_attributes(genai.of_reply(reply, content))
            return reply

    async def tool(self, tool: Tool, arguments: str, context: object, key: str) -> str:
        spans, work = self._spans, WORK.get()
        id = work.call.id if work.call and work.call.name == tool.name else ""
        about = work.attributes | genai.of_call(ToolCall(id, tool.name, arguments), spans.content)
        with spans.around(spans.start(f"execute_tool {tool.name}", None, about)) as span:
            text = to_text(await tool.call(arguments, context=context, key=key))
            if spans.content:
                span.set_attribute("gen_ai.tool.call.result", encodable(text))
            return text
