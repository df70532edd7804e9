from clickpen.core.updates import PartialOutput, Tagged
from clickpen.store import Codec
from clickpen.temporal import task_activity


def test_partial_outputs_do_not_push_text_out_of_the_window(monkeypatch):
    monkeypatch.setattr(task_activity, "WINDOW_SECONDS", 3_600)
    buffer = task_activity.ProgressBuffer(Codec())
    for size in range(1, 41):
        buffer.add("word")
        buffer.add(Tagged(PartialOutput, "x" * size * 1_000))
    first, *texts = buffer.window()
    assert first == 0 and texts.count('"word"') == 40
    assert sum(text.startswith("PartialOutput ") for text in texts) == 1
