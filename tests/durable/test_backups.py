"""What docs/production.md says of backups."""

import asyncio
import subprocess

import pytest

from clickpen import Runtime
from tests.durable.machines import Book, Read, Work, until
from tests.stores import sql

pytestmark = pytest.mark.real_time


def copy_of(store, request):
    if not store.startswith("postgresql:"):
        sql(store, f"VACUUM INTO '{store}.copy'")
        return f"{store}.copy"
    server, schema = request.getfixturevalue("postgres"), store.rpartition("%3D")[2]
    dump = subprocess.check_output([server.programs / "pg_dump", "-n", schema, store])
    sql(store, f"CREATE DATABASE {schema}")
    copy = store.replace("/postgres?", f"/{schema}?")
    subprocess.run(
        [server.programs / "psql", "-q", copy], input=dump, capture_output=True, check=True
    )
    return copy


async def test_a_copy_of_a_live_store_goes_on_and_repeats_later_work_with_its_key(store, request):
    keys = []

    async def body(self, name):
        keys.append(self.idempotency_key)
        return name

    async with Runtime(store=store, machines=[book := Book(body)], lease=0.4) as runtime:
        ref = await runtime.spawn(book, id="a")
        copy = await asyncio.to_thread(copy_of, store, request)
        await ref.cast(Work("pay"))
        await until(lambda: ref.call(Read()))
    async with Runtime(store=copy, machines=[book], lease=0.4) as runtime:
        ref = await runtime.get("a")
        assert await ref.call(Read()) == ()
        await ref.cast(Work("pay"))
        await until(lambda: ref.call(Read()))
    assert keys == keys[:1] * 2
