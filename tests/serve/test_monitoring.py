"""`/health` and `/metrics`, and the same metrics through OpenTelemetry."""

import asyncio
import re
import time
import uuid
from pathlib import Path

import pytest
from fastapi import FastAPI

from clickpen import Runtime
from clickpen.llm.counters import count_rate_limit_wait
from clickpen.serve import Access, create_app
from clickpen.store import Store, stats
from tests.durable.machines import Alarm, Book, Read, Work, doomed, until
from tests.serve.served import TOKEN, client_of, ok, serving, settled, start
from tests.stores import sql
from tests.streamer import streamer

DOCS = Path(__file__).parents[2] / "docs"

pytestmark = pytest.mark.real_time


async def scrape(client, **options):
    response = await client.get("/metrics", **options)
    assert response.headers["content-type"].startswith("text/plain; version=0.0.4")
    lines = (line.rpartition(" ") for line in response.text.splitlines() if line[0] != "#")
    return {name: float(value) for name, _, value in lines}


def total(samples, name, label=""):
    return sum(value for key, value in samples.items() if key.startswith(name) and label in key)


async def test_only_a_large_count_is_reused(store, monkeypatch):
    monkeypatch.setattr(stats, "MAX_COUNTED", 2)
    monkeypatch.setattr(stats, "AGE_FACTOR", 10**6)
    monkeypatch.setattr(stats, "SLOW", 0)
    async with Runtime(store=store) as runtime:
        refs = [await runtime.spawn(Book()) for _ in range(4)]
        assert (await runtime.store._stats()).runs["idle"] == 4
        await refs[0].cast("end")
        await refs[0].result()
        counts = (await runtime.store._stats()).runs
        assert (counts["idle"], counts["done"]) == (4, 1)


async def test_metrics_have_runs_commits_tokens_cost_and_waits(store):
    async with serving(streamer(), store) as client:
        before = await scrape(client)
        await start(client, input="Where?")
        usage = (await settled(client))["usage"]
        count_rate_limit_wait('a "quoted"\nname', 1.5)
        after = await scrape(client)

    def rise(*key):
        return total(after, *key) - total(before, *key)

    assert after["clickpen_store_up"] == 1 and after["clickpen_overdue_seconds"] == 0
    assert (rise("clickpen_runs", '"done"'), rise("clickpen_runs")) == (1, 1)
    assert rise("clickpen_model_tokens_total", '"input"') == usage["input_tokens"] > 0
    assert rise("clickpen_model_dollars_total") == pytest.approx(0.2)
    assert rise(r'clickpen_rate_limit_wait_seconds_total{model="a \"quoted\"\nname"}') == 1.5
    assert rise("clickpen_commit_seconds_count") == rise("clickpen_commit", '"+Inf"') > 2
    assert rise("clickpen_commit_seconds_sum") > 0


@pytest.mark.parametrize("cause", ["timer", "message", "dead worker"])
async def test_a_run_is_overdue_from_when_a_worker_should_have_acted(store, cause):
    async def body(self, name):
        await asyncio.Event().wait()

    async with (doomed if cause == "dead worker" else Runtime)(store=store) as runtime:
        ref = await runtime.spawn(Book(body), id="a")
        await ref.cast(Work("job") if cause == "dead worker" else Alarm("late", 3_600))
        await ref.call(Read())
    async with Store(store) as opened:

        async def overdue_in(seconds):
            return await opened._db_thread.read(stats.overdue, time.time() + seconds)

        if cause == "dead worker":
            assert await until(lambda: overdue_in(0)) < 10
            return
        assert await overdue_in(100) == 0
        if cause == "message":
            await opened.send("a", "close")
        assert 100 <= await overdue_in(100 if cause == "message" else 3_700) < 110


async def test_health_needs_no_token_and_metrics_need_a_caller_who_sees_all_runs(file):
    def hook(request):
        return Access("ada") if "x-user" in request.headers else None

    async with serving(Book(), file, token=TOKEN, authenticate=hook) as client:
        assert ok(await client.get("/health")) == {"status": "ok"}
        assert (await client.head("/health")).status_code == 200
        assert (await client.get("/health", headers={"Host": "foreign.test"})).status_code == 403
        for path in ("/metrics", "/runs/health"):
            assert (await client.get(path)).status_code == 401
        assert (await client.get("/metrics", headers={"X-User": "ada"})).status_code == 403
        assert await scrape(client, headers={"Authorization": f"Bearer {TOKEN}"})


async def test_a_mounted_app_has_health_too(file):
    app = create_app(Book(), store=file, token=TOKEN)
    (outer := FastAPI()).mount("/agents", app)
    async with app.lifespan(), client_of(outer) as client:
        assert ok(await client.get("/agents/health")) == {"status": "ok"}


async def test_a_store_that_fails_is_unhealthy_and_the_reply_does_not_say_why(file):
    async with serving(Book(), file) as client:
        sql(str(file), "ALTER TABLE clickpen_runs RENAME TO gone")
        assert ok(await client.get("/health"), 503) == {"status": "unavailable"}
        assert (await scrape(client))["clickpen_store_up"] == 0
        sql(str(file), "ALTER TABLE gone RENAME TO clickpen_runs")
        assert ok(await client.get("/health")) == {"status": "ok"}


async def test_the_metrics_go_through_opentelemetry(file):
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import InMemoryMetricReader

    from clickpen.otel import instrument, uninstrument

    def collect():
        (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
        return {metric.name: metric.data.data_points for metric in scope.metrics}

    instrument(meter_provider=MeterProvider([reader := InMemoryMetricReader()]))
    try:
        async with Runtime(store=file) as runtime:
            await (await runtime.spawn(streamer(), "Where?")).result()
            assert "clickpen.runs" not in collect()  # It must not wait for the loop that it blocks.
            points = await asyncio.to_thread(collect)
    finally:
        uninstrument()
    assert {p.attributes["status"]: p.value for p in points["clickpen.runs"] if p.value} == {
        "done": 1
    }
    assert points["clickpen.overdue"][0].value == 0 and points["clickpen.commit"][0].count > 2
    assert sum(point.value for point in points["clickpen.model.dollars"]) >= 0.2
    assert "clickpen.model.dollars" not in collect()


@pytest.mark.in_memory
async def test_a_server_on_temporal_has_health_and_counts_its_runs(cluster):
    from clickpen.temporal import TemporalRuntime

    id = uuid.uuid4().hex
    app = create_app(TemporalRuntime(cluster.address, machines=[Book()], task_queue=id))
    async with app.lifespan(), client_of(app) as client:
        assert ok(await client.get("/health")) == {"status": "ok"}
        await start(client, id)
        await until(app.state.runtime._source.store.runs)
        samples = await scrape(client)
    assert samples['clickpen_runs{status="open"}'] == 1
    assert "clickpen_overdue_seconds" not in samples


async def test_the_docs_name_every_metric_and_no_other(file):
    def named(text):
        return {re.sub("_(bucket|sum|count)$", "", n) for n in re.findall(r"clickpen_\w+", text)}

    async with serving(Book(), file) as client:
        served = named((await client.get("/metrics")).text)
    assert named((DOCS / "observability.md").read_text("utf-8")) == served
    assert named((DOCS / "production.md").read_text("utf-8")) <= served
