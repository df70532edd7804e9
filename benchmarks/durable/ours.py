"""The clickpen contender. A task waits for its step's commit, so no two steps share a sync."""

from benchmarks.durable.trial import PRAGMAS, Trial, message
from benchmarks.timing import Timer
from clickpen import Chain, Done, Event, Machine, Next, Runtime, goto, keep, state, task
from clickpen.store import Store


class Appender(Machine[None, Chain, None]):
    steps: int

    def init(self, input: None) -> Next[Chain]:
        return goto(self.appending, task(self.write, 0), data=Chain())

    async def write(self, number: int) -> str:
        return message(number)

    @state
    def appending(self, event: Event, chain: Chain) -> Next[Chain]:
        match event:
            case Done(text) if len(chain) + 1 < self.steps:
                return keep(task(self.write, len(chain) + 1), data=chain.user(text))
            case Done(text):
                return self.stop(None, data=chain.user(text))
        return None


async def clickpen(path: str, steps: int) -> Trial:
    machine = Appender(steps)
    async with Runtime(store=path, machines=[machine]) as runtime:
        with Timer() as timer:
            await (await runtime.spawn(machine, id="run")).result()
        pragmas = await runtime.store._db_thread.read(lambda db: db.row(PRAGMAS))
    async with Store(path) as store:
        chain = (await store.snapshot("run", machine)).data
        saved = len(await store.history("run"))
    return Trial(timer, pragmas, saved, [each.text for each in chain])
