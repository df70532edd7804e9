"""The embedded model: llama.cpp on this computer, with no key and no compiler."""

from clickpen.llm.local.prompt import PROMPT, Prompt

__all__ = ["PROMPT", "Prompt"]
