"""examples/support_desk.py on a scripted model, whose replies follow from the chain alone."""

import runpy
from pathlib import Path
from unittest.mock import patch

from clickpen.llm import ToolResult
from clickpen.testing import ScriptedModel, calls


def answer(chain):
    if isinstance(chain[-1], ToolResult):
        return f"All set. {chain[-1].text}"
    if "refund" in chain[-1].text:
        return calls(("refund", {"order": 1042, "amount": 249}))
    return "Hello! How can I help?"


model = ScriptedModel(*[answer] * 50)
with patch("clickpen.flows.wrapper.load_model", lambda name: model):
    names = runpy.run_path(str(Path(__file__).parents[2] / "examples/support_desk.py"))
desk, provide = names["desk"], names["provide"]
