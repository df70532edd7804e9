"""Each provider with its strict fake, and what the tests of providers share."""

from dataclasses import dataclass

import pytest

from clickpen.llm.chain import Chain
from clickpen.llm.errors import ModelError
from clickpen.llm.names import load_model
from clickpen.llm.tools import Tool
from tests.fake_anthropic import FakeAnthropic
from tests.fake_openai import FakeDeepSeek, FakeGemini, FakeOllama, FakeOpenAI
from tests.fake_responses import FakeResponses

HELLO = Chain().user("Hello")
KEY = "sk-very-secret-key"


@dataclass(frozen=True)
class Provider:
    name: str
    fake: type
    key_variable: str = "OPENAI_API_KEY"
    url_variable: str = "OPENAI_BASE_URL"

    def model(self, server, **options):
        return load_model(self.name, base_url=server.url, **options)

    async def reply_to(self, response, chain=HELLO, **arguments):
        with self.fake(response) as server:
            return await self.model(server, api_key=KEY).complete(chain, **arguments)


RESPONSES = Provider("openai:gpt", FakeResponses)
CHAT = Provider("openai-chat:gpt", FakeOpenAI)
CLAUDE = Provider(
    "anthropic:claude-haiku-4-5", FakeAnthropic, "ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL"
)
OLLAMA = Provider("ollama:qwen3:8b", FakeOllama, "OLLAMA_API_KEY", "OLLAMA_HOST")
DEEPSEEK = Provider("openai-chat:deepseek-v4-pro", FakeDeepSeek)
GEMINI = Provider("openai-chat:gemini-3-pro", FakeGemini)
SERVED = [RESPONSES, CHAT, CLAUDE, OLLAMA]
EVERY = [*SERVED, DEEPSEEK, GEMINI]


def each(*providers):
    return pytest.mark.parametrize("provider", providers, ids=lambda provider: provider.name)


def add(a: int, b: int = 1) -> int:
    """Add two numbers."""
    return a + b


def now() -> str:
    return "noon"


ADD, NOW = Tool(add), Tool(now)


async def failure_of(request):
    """The error of a request, which must be one line that holds no secret."""
    with pytest.raises(ModelError) as raised:
        await request
    failure = raised.value
    assert len(str(failure).splitlines()) == 1
    assert "secret" not in str(failure)
    assert (failure.__cause__, failure.__context__) == (None, None)
    return failure
