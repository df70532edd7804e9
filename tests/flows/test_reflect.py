import json

import pytest

from clickpen import Answer, Reflect, run
from clickpen.flows import Critique, NotAccepted
from clickpen.testing import ScriptedModel
from tests.flows.watching import Shout, watch


def critique(feedback, accepted):
    return json.dumps({"feedback": feedback, "accepted": accepted})


async def test_drafts_until_its_own_model_accepts():
    model = ScriptedModel("one {draft}", critique("Longer.", False), "two", critique("", True))
    seen = await watch(Reflect(Answer(model)), "Write {x}")
    assert seen.said == ["one {draft}", Critique("Longer.", False), "two", Critique("", True)]
    assert (seen.outcome.output, seen.outcome.usage.requests) == ("two", 4)
    assert model.chains[1][0].text.endswith("Request: Write {x}\n\nAnswer: one {draft}")
    assert model.chains[3][0].text.endswith("Request: Write {x}\n\nAnswer: two")
    assert "Longer." in seen.outcome.chain[2].text and len(seen.outcome.chain) == 4


async def test_at_the_limit_it_gives_the_last_draft_or_fails_if_told_to():
    def never(draft):
        return Critique("No.", False)

    assert await run(Reflect(Answer(ScriptedModel(*"abc")), never, max_drafts=2), "Write") == "b"
    with pytest.raises(NotAccepted, match="draft 3 of 3 was not accepted: No") as caught:
        await run(Reflect(Answer(ScriptedModel(*"abcd")), never, must_accept=True), "Write")
    assert caught.value.chain[-1].text == "c"


async def test_machine_that_takes_text_gets_the_question_with_the_feedback():
    reflect = Reflect(Shout(), lambda draft: Critique("more", "MORE" in draft), revise="{feedback}")
    assert await run(reflect, "hey") == "HEY\n\nMORE"


def test_critic_is_never_a_model_that_nobody_chose():
    with pytest.raises(TypeError, match="Shout has no model of its own: give critic="):
        Reflect(Shout())
