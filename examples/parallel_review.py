"""Parallelisation: sections side by side, and a vote.

python examples/parallel_review.py "We will store passwords as plain text."
"""

import asyncio
import sys
from typing import Literal

from clickpen import Chain, Model, load_model
from clickpen.llm import parallel, vote

ANGLES = ["security", "cost", "maintenance"]


async def review(model: Model, plan: str) -> tuple[dict[str, str], str]:
    async def section(angle: str) -> str:
        chain = Chain(f"Review the plan for {angle} alone, in one sentence.").user(plan)
        text, _ = await model.ask(chain)
        return text

    async def ballot() -> str:
        chain = Chain("Would a careful engineer approve or reject this plan?").user(plan)
        verdict, _ = await model.ask(chain, Literal["approve", "reject"])
        return verdict

    # One section may be missing. A second failure cancels the rest, and is raised.
    sections = await parallel(section, ANGLES, limit=2, may_fail=1)
    texts = [text if isinstance(text, str) else f"(not reviewed: {text})" for text in sections]
    # A verdict needs two of the three ballots. One that fails abstains.
    return dict(zip(ANGLES, texts, strict=True)), await vote(ballot, 3)


async def main(plan: str = "We will store our users' passwords as plain text.") -> None:
    sections, verdict = await review(load_model(temperature=0.7), plan)  # so that ballots differ
    print(
        *(f"{angle}: {text}" for angle, text in sections.items()), f"verdict: {verdict}", sep="\n"
    )


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
