"""Prompt chaining: an outline, an article from the whole chain, a translation from a fresh one.

python examples/article_builder.py "Why the tides turn" French
"""

import asyncio
import sys
from dataclasses import dataclass

from pydantic import BaseModel, Field

from clickpen import Chain, Model, load_model
from clickpen.llm import stage


class Outline(BaseModel):
    title: str
    sections: list[str] = Field(min_length=2, max_length=3, description="Short headings.")

    def represent(self) -> str:  # how later stages see it, in place of its JSON
        return "\n".join([self.title, *(f"- {section}" for section in self.sections)])


@dataclass(frozen=True)
class Built:
    outline: Outline
    article: str
    translation: str
    chains: dict[str, Chain]  # each stage's, to print, store or carry on from


async def build(model: Model, topic: str, language: str) -> Built:
    with stage("outline"):
        start = Chain("You write short, plain articles.").user(f"Outline an article on: {topic}")
        outline, outlined = await model.ask(start, Outline)
    with stage("article"):
        article, written = await model.ask(outlined.user("Write it, in under 120 words."))
    with stage("translation"):
        fresh = Chain().user(f"Translate this into {language}:\n\n{article}")
        translation, translated = await model.ask(fresh)
    chains = {"outline": outlined, "article": written, "translation": translated}
    return Built(outline, article, translation, chains)


async def main(topic: str = "Why the tides turn", language: str = "French") -> None:
    built = await build(load_model(), topic, language)
    print(built.chains["article"], built.translation, sep="\n\n")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
