import pytest

from clickpen import FromContext, tool
from tests.pools import Pool, agent, query, until_waiting

pytestmark = pytest.mark.real_time


async def test_only_a_worker_needs_clients_and_a_later_one_uses_its_own(on, id):
    desk, log = agent(tool(query, approval=True)), []

    async def connect(tenant):
        yield Pool(tenant)
        log.append("closed")

    with pytest.raises(TypeError, match=r"needs Live\[Pool\]"):
        await on(desk).__aenter__()
    async with on(desk, work=False) as client:
        ref = await client.spawn(desk, "Go", id=id, context="acme")
        async with on(desk, provide={Pool: Pool("first")}):
            await until_waiting(ref)
        async with on(desk, provide={Pool: FromContext(connect)}):
            await ref.approve()
            assert (await ref.result()).output == "acme: SELECT 1"
    assert log == ["closed"]
