"""Routing with no machine: classify, look up that domain's data, summarise with its prompt.

python examples/topic_analyzer.py "Why do bond prices fall when interest rates rise?"
"""

import asyncio
import re
import sys
from typing import Literal

from pydantic import BaseModel, Field

from clickpen import Chain, Model, load_model
from clickpen.llm import stage

Domain = Literal["entertainment", "science", "finance"]

PROMPTS: dict[Domain, str] = {
    "entertainment": "You write for a culture magazine. Be lively.",
    "science": "You explain science to a lay reader. Be exact.",
    "finance": "You are a financial analyst. Be sober, and give no advice.",
}
SAMPLE_DATA: dict[Domain, list[str]] = {
    "entertainment": [
        "A feature film is usually shown at 24 frames a second.",
        "The first Academy Awards for films were presented in 1929.",
        "A standard piano has 88 keys.",
    ],
    "science": [
        "Tides are caused mainly by the gravity of the Moon.",
        "Light from the Sun takes about eight minutes to reach the Earth.",
        "Plants use light to turn water and carbon dioxide into sugar.",
    ],
    "finance": [
        "When interest rates rise, older bonds pay less than new ones, so their prices fall.",
        "The longer a bond has to run, the more its price moves with rates.",
        "Inflation lowers what a fixed sum of money can buy.",
    ],
}


class Topic(BaseModel):
    search_terms: list[str] = Field(min_length=1, max_length=4)
    domain: Domain


class Analysis(BaseModel):
    summary: str
    key_points: list[str] = Field(min_length=1, max_length=3)


def look_up(topic: Topic) -> list[str]:
    """The domain's facts that share the start of a word with the search terms."""
    stems = re.findall(r"\b\w{4}", " ".join(topic.search_terms).lower())
    return [fact for fact in SAMPLE_DATA[topic.domain] if any(s in fact.lower() for s in stems)]


async def analyze(model: Model, question: str) -> tuple[Topic, Analysis]:
    with stage("classify"):
        task = "Give search terms for the question, and say which domain it belongs to."
        topic, _ = await model.ask(Chain(task).user(question), Topic)
    with stage("summarise"):
        facts = "\n".join(look_up(topic)) or "None were found."
        chain = Chain(PROMPTS[topic.domain]).user(f"Facts:\n{facts}\n\nQuestion: {question}")
        analysis, _ = await model.ask(chain, Analysis)
    return topic, analysis


async def main(question: str = "Why do bond prices fall when interest rates rise?") -> None:
    topic, analysis = await analyze(load_model(), question)
    print(f"{topic.domain} ({', '.join(topic.search_terms)})", analysis.summary, sep="\n")
    print(*(f"- {point}" for point in analysis.key_points), sep="\n")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
