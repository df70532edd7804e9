"""The requests that the recordings answer."""

from clickpen import Chain, Orchestrate, ReAct, Reflect, load_model, run
from clickpen.llm import Image
from tests.released.v0_1.program import Receipt


async def ask_named_model(shop, url):
    """The server is busy at first. Then it calls a tool, answers, and gives the typed answer."""
    model = load_model("anthropic:claude-haiku-4-5", base_url=url, api_key="key")
    agent = ReAct(model, tools=shop.agent().tools, system="One.\nTwo.", output=Receipt)
    question = Chain().user("Pay this.", Image(b"\x89PNG\r\n\x1a\n", "image/png"))
    return await run(agent, question, full=True)


async def ask_own_model(shop):
    return await run(Reflect(Orchestrate(shop, shop.agent()), max_drafts=1), "pay 1, email 2")
