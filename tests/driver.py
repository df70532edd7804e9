"""Drives `step` by hand, with no event loop, and carries on from JSON after every step."""

from weakref import WeakKeyDictionary

from clickpen import Call, Caller, Cast, Done, Failed
from clickpen.core import effects, signals, start, step
from clickpen.runtime import Emitted
from clickpen.store import Codec

_codecs = WeakKeyDictionary()  # each with the last snapshot that it loaded, by that one's text


def stored_step(machine, snapshot, signal, now, observe=None, tree=None):
    """`step`, from a snapshot that has been stored. It also checks that `step` changed nothing."""
    if machine not in _codecs:
        _codecs[machine] = Codec(machine), {}
    codec, last = _codecs[machine]
    text = codec.dumps(snapshot)
    loaded = last.pop(text, None) or codec.loads(text)
    after, todo = step(machine, loaded, signal, now, observe, tree)
    assert codec.dumps(loaded) == text
    last.clear()
    stored = codec.dumps(after)
    last[stored] = codec.loads(stored)
    return after, todo


class Driver:
    def __init__(self, machine, input=None, context=None):
        self.machine, self.now = machine, 0
        self.effects, self.timers, self.tasks, self.calls = [], {}, {}, 0
        self._take(*start(machine, input, id="run", now=0, context=context))

    def _take(self, snapshot, todo):
        self.snapshot, self.last = snapshot, todo
        self.effects += todo
        for effect in todo:
            match effect:
                case effects.StartTimer(id, due):
                    self.timers[id] = due
                case effects.CancelTimer(id):
                    self.timers.pop(id, None)
                case effects.StartTask():
                    self.tasks[effect.id] = effect
                case effects.CancelTask(id):
                    self.tasks.pop(id, None)

    def signal(self, signal):
        self._take(*stored_step(self.machine, self.snapshot, signal, self.now))

    def cast(self, message):
        self.signal(Cast(message))

    def call(self, message):
        self.calls += 1
        self.signal(Call(message, Caller(self.calls, "run")))

    def task(self, key):
        (found,) = [task for task in self.tasks.values() if task.key == key]
        return found

    def finish(self, key, value=None):
        task = self.tasks.pop(self.task(key).id)
        outcome = Failed(value) if isinstance(value, Exception) else Done(value)
        self.signal(signals.Finished(task.id, outcome, task.attempt))

    def advance(self, seconds):
        until = self.now + seconds
        while due := [(at, id) for id, at in self.timers.items() if at <= until]:
            self.now, id = min(due)
            del self.timers[id]
            self.signal(signals.Expired(id))
        self.now = until

    def restart(self):
        self.timers, self.tasks = {}, {}
        self.signal(signals.Restarted())

    def of(self, kind):
        return [effect for effect in self.effects if isinstance(effect, kind)]

    @property
    def state(self):
        return self.snapshot.state

    @property
    def data(self):
        return self.snapshot.data

    @property
    def error(self):
        return self.snapshot.outcome.error

    @property
    def emitted(self):
        updates = [effect.update for effect in self.of(effects.Publish)]
        return [update.value for update in updates if isinstance(update, Emitted)]

    @property
    def answers(self):
        """By the call's number: its value, or its error."""
        return {
            effect.caller.id: getattr(effect.outcome, "error", None) or effect.outcome.value
            for effect in self.of(effects.Respond)
        }
