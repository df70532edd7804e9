import pytest

from clickpen import Runtime, Schedule
from clickpen.serve import Access, create_app
from tests.runtime.test_schedules import every, firings, job, until
from tests.serve.served import ok, serving


async def test_no_client_can_start_stop_or_forestall_a_schedule(file):
    async with serving(job, file, schedules=[every()]) as client:
        await until(2)
        (record,) = ok(await client.get("/runs"))
        path = f"/runs/{record['id']}"
        ok(await client.post("/runs", json={"machine": record["machine"]}), 422)
        ok(await client.post(f"{path}/cancel"), 409)
        ok(await client.post(f"{path}/cast", json={"message": "stop"}), 409)
        ok(await client.post(f"{path}/fork"), 201)  # The copy is only data.
        taken = "job@1970-01-01T00:00:10Z-00000000"
        ok(await client.post("/runs", json={"id": taken, "input": 99}), 201)
        await until(25)
        runs = ok(await client.get("/runs", params={"status": "done"}))
        assert len(runs) == 2
        assert ok(await client.get(f"/runs/{runs[0]['id']}"))["output"] == pytest.approx(20, abs=3)
    assert await firings(file) == [10, 10, 20]


async def test_a_name_with_a_users_prefix_makes_the_runs_hers(file):
    def authenticate(request):
        return Access(request.headers["user"])

    schedule = Schedule("ada:job", job, "*/10 * * * * *", input=0.0)
    async with serving(job, file, schedules=[schedule], authenticate=authenticate) as client:
        await until(15)
        seen = [ok(await client.get("/runs", headers={"user": user})) for user in ("ada", "bob")]
    assert [len(runs) for runs in seen] == [1, 0]


def test_schedules_that_the_app_would_not_run_are_refused(file):
    with pytest.raises(TypeError, match=r"give schedules=\.\.\. to the runtime"):
        create_app(Runtime(store=file, machines=[job]), schedules=[every()])
    with pytest.raises(ValueError, match="list the flow"):
        create_app(store=file, schedules=[every()])
