"""The pytest plugin, as a user's project meets it: each run is a process of its own."""

import os
from pathlib import Path

import pytest

import clickpen
from tests.fake_openai import FakeOpenAI
from tests.fake_responses import FakeResponses
from tests.fake_server import Say
from tests.test_docs import ROOT, code_of

pytest_plugins = ["pytester"]

SHOP = """
import os
from enum import Enum
from clickpen import *

agent = ReAct("openai-chat:gpt")

async def careless(question):
    try:
        return await run(agent, question)
    except Exception:
        return "Sorry."

class Ticket(Machine[None, None, str]):
    accepts = str

    def init(self, input):
        return goto(self.open, state_timeout(3 * 86400))

    @state(to=["late", "closed"])
    def open(self, event, data):
        return goto(self.late if isinstance(event, Timeout) else self.closed, internal())

    @state
    def late(self, event, data):
        return self.stop("late")

    @state
    def closed(self, event, data):
        return self.stop("closed")
"""


@pytest.fixture
def server():
    with FakeOpenAI("Hello from the server.") as server:
        yield server


@pytest.fixture
def project(pytester, monkeypatch, server):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTHONPATH", str(Path(clickpen.__file__).parent.parent), os.pathsep)
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", "sk-only-for-the-fake")
    monkeypatch.setenv("COLUMNS", "200")
    pytester.makepyfile(shop=SHOP)

    def run(tests, *options):
        pytester.makepyfile(test_it=tests)
        strict = "-p", "pytest_clickpen", "--strict-markers", "-W", "error"
        return pytester.runpytest_subprocess(*strict, *options)

    return run


def test_tests_that_do_not_ask_get_no_import_no_guard_and_no_loop(project, server):
    tests = """
        import sys, pytest

        def test_nothing_is_imported():
            assert "clickpen" not in sys.modules

        @pytest.fixture
        def virtual_runtime():
            return "my own"

        async def test_is_left_to_other_plugins(virtual_runtime):
            pass

        def test_reaches_the_server(virtual_runtime):
            import shop
            assert shop.run_sync(shop.agent, "Hi") == "Hello from the server."
    """
    result = project(tests)
    result.assert_outcomes(passed=2, failed=1)
    result.stdout.fnmatch_lines(["async def functions are not natively supported*"])


@pytest.mark.parametrize("options", [(), ("-p", "anyio.pytest_plugin", "-o", "anyio_mode=auto")])
def test_virtual_time_and_the_script_in_place_of_a_named_model(project, server, options):
    tests = """
        import asyncio, pytest, shop

        @pytest.fixture(scope="module")
        def anyio_backend():
            return "asyncio"

        async def test_three_days(virtual_runtime):
            assert await (await virtual_runtime.spawn(shop.Ticket())).result() == "late"
            assert asyncio.get_running_loop().time() == pytest.approx(3 * 86400)

        @pytest.mark.virtual_time
        class TestScript:
            @pytest.mark.parametrize("line", ["One.", "Two."])
            async def test_stands_in(self, scripted_model, line):
                scripted_model.say(line)
                assert await shop.careless("Hi") == line
                assert scripted_model.chains[0].question == "Hi"

            async def test_runs_out_unseen(self, scripted_model):
                assert await shop.careless("Hi") == "Sorry."

            async def test_fails(self):
                assert await asyncio.sleep(86400, 1) == 2

        def test_is_not_async(virtual_runtime):
            pass
    """
    result = project(tests, *options)
    result.assert_outcomes(passed=3, failed=2, errors=1)
    result.stdout.fnmatch_lines(
        [
            "FAILED *test_runs_out_unseen*the script has 0 replies*",
            "FAILED *test_fails* assert 1 == 2",
            "ERROR *test_is_not_async* is for a test that is an `async def`",
        ]
    )
    assert server.connections == 0


def test_a_fixture_gives_the_virtual_runtime_its_clients(project):
    tests = """
        import pytest
        from clickpen import Live, ReAct
        from clickpen.testing import calls

        def greet(name: Live[str]):
            return f"Hello, {name}."

        @pytest.fixture
        def clickpen_provide():
            return {str: "Ada"}

        async def test_has_them(virtual_runtime, scripted_model):
            scripted_model.say(calls(("greet", {})), lambda chain: chain[-1].text)
            ref = await virtual_runtime.spawn(ReAct("openai-chat:gpt", tools=[greet]), "Hi")
            assert (await ref.result()).output == "Hello, Ada."
    """
    project(tests).assert_outcomes(passed=1)


def test_guard_fails_a_test_that_swallows_the_error_and_a_marker_lifts_it(project, server):
    tests = """
        import pytest, shop

        async def test_guarded(virtual_runtime):
            assert await shop.careless("Hi") == "Sorry."

        @pytest.mark.real_model
        async def test_let_through(virtual_runtime):
            assert await shop.careless("Allowed") == "Hello from the server."
    """
    result = project(tests)
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(
        ["this test asked the real model openai-chat:gpt, after User(text='Hi'*"]
    )
    assert [each["messages"][-1]["content"] for each in server.requests] == ["Allowed"]


def test_setting_guards_every_test_with_its_fixtures_threads_and_embedded_models(project, server):
    tests = """
        import asyncio, threading, pytest, shop

        @pytest.fixture(scope="module")
        def warmed():
            asyncio.run(shop.careless("Hi"))

        def test_fixture(warmed):
            pass

        def test_thread():
            (thread := threading.Thread(target=asyncio.run, args=[shop.careless("Hi")])).start()
            thread.join()

        def test_embedded():
            shop.run_sync(shop.ReAct("local:missing.gguf"), "Hi")

        def test_innocent():
            pass
    """
    result = project(tests, "-o", "clickpen_guard=true")
    result.assert_outcomes(passed=1, failed=2, errors=1)
    result.stdout.fnmatch_lines(["this test asked the real model local:missing.gguf*"])
    assert server.connections == 0


def test_marked_test_records_only_when_told_to(project, server, pytester):
    tests = """
        import pytest, shop

        @pytest.mark.recorded
        @pytest.mark.parametrize("question", ["../Hi?"])
        async def test_greets(virtual_runtime, question):
            assert await shop.careless(question) == "Hello from the server."
    """
    project(tests).stdout.fnmatch_lines(["there is no recording*--clickpen-record*", "*1 failed*"])
    assert server.connections == 0
    project(tests, "--clickpen-record").assert_outcomes(passed=1)
    (file,) = pytester.path.glob("recordings/test_it/test_greets*Hi*.json")
    file.rename("named.json")
    tests = tests.replace("mark.recorded", "mark.recorded('named.json')")
    project(tests).assert_outcomes(passed=1)
    assert len(server.requests) == 1


def test_manual_runs_as_tests(project, monkeypatch):
    manual = code_of(ROOT / "docs/testing.md")
    with FakeResponses("It is Paris.") as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        project(manual, "--clickpen-record").assert_outcomes(passed=manual.count("def test_"))


def test_eval_is_recorded_and_then_needs_no_model(project, monkeypatch):
    page = code_of(ROOT / "docs/evals.md")
    in_order = page.replace(
        "evaluate(answer, progress", "evaluate(answer, max_concurrency=1, progress"
    )
    looks = [Say(calls=(("order_status", {"order": order}),)) for order in (1042, 7)]
    with FakeResponses(looks[0], "It has shipped.", looks[1], "It has shipped.") as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        project(in_order, "--clickpen-record").assert_outcomes(passed=1)
    project(page).assert_outcomes(passed=1)


BOTH_WAYS = """
    import shop

    async def test_late(virtual_runtime):
        await (await virtual_runtime.spawn(shop.Ticket())).result()

    async def test_closed(virtual_runtime):
        await (await virtual_runtime.spawn(shop.Ticket())).cast("close")
"""
ALL = "--clickpen-cov=shop", "--clickpen-cov-fail-under=100"


def test_coverage_names_what_is_missing_and_fails_the_run(project):
    result = project(BOTH_WAYS, *ALL, "-k", "late")
    result.assert_outcomes(passed=1)
    lines = [
        "shop.Ticket * 2/3 * 1/2  closed, open -> closed",
        "FAILED: 60% is under the required 100%",
    ]
    result.stdout.fnmatch_lines(lines)
    assert result.ret == pytest.ExitCode.TESTS_FAILED


def test_coverage_of_workers_is_merged(project):
    result = project(BOTH_WAYS, *ALL, "-p", "xdist.plugin", "-n2", "-v")
    result.stdout.fnmatch_lines_random(["*gw0*PASSED*", "*gw1*PASSED*", "Reached: 100%"])
    assert result.ret == pytest.ExitCode.OK


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--clickpen-cov=shoq", "imported no machine from shoq"),
        ("--clickpen-cov=src/shop.py", "takes a module"),
        ("--clickpen-cov-fail-under=5", "needs --clickpen-cov"),
    ],
)
def test_coverage_of_nothing_is_an_error(project, option, message):
    result = project(BOTH_WAYS, option)
    assert result.ret and message in result.stdout.str() + result.stderr.str()
