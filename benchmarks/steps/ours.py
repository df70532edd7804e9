"""clickpen's turn. The time includes starting and ending the runtime and the run."""

from benchmarks.steps.trial import Count
from clickpen import Cast, Event, Machine, Next, Runtime, goto, state


class Counter(Machine[None, int, int]):
    accepts = str
    steps: int

    def init(self, input: None) -> Next[int]:
        return goto(self.a, data=0)

    @state(to=["b"])
    def a(self, event: Event, count: int) -> Next[int]:
        return goto(self.b, data=count + 1) if isinstance(event, Cast) else None

    @state(to=["a"])
    def b(self, event: Event, count: int) -> Next[int]:
        if not isinstance(event, Cast):
            return None
        return goto(self.a, data=count + 1) if count + 1 < self.steps else self.stop(count + 1)


def clickpen(steps: int) -> Count:
    machine = Counter(steps)

    async def count() -> int:
        async with Runtime() as runtime:
            ref = await runtime.spawn(machine)
            for _ in range(steps):
                await ref.cast("step")
            return await ref.result()

    return count
