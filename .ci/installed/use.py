"""Uses an installed clickpen: `use.py [EXTRA]` does the main job, and then that extra's."""

import re
import subprocess
import sys
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import clickpen
from clickpen import Answer, ReAct, load_model, run_sync
from clickpen.testing import ScriptedModel, calls

COMMAND = Path(sys.executable).with_name("clickpen")


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def calling(name, arguments, tools=(add,)):
    model = ScriptedModel(calls((name, arguments)), lambda chain: chain[-1].text)
    return ReAct(model, tools=tools)


agent = calling("add", {"a": 2, "b": 3})
greeter = Answer(ScriptedModel("Hello"))


def none():
    done = subprocess.run([COMMAND, "run", "use.py:agent", "2 + 3?"], capture_output=True)
    assert done.stdout.strip() == b"5", done
    for module in ("mcp", "otel", "serve", "temporal", "store.postgres"):
        try:
            import_module(f"clickpen.{module}")
        except ModuleNotFoundError as error:
            assert f"clickpen[{module.removeprefix('store.')}]" in str(error)
        else:
            raise AssertionError(f"{module} loads without its extra")
    (plugin,) = entry_points(group="pytest11", name="pytest_clickpen")
    assert plugin.dist.locate_file("pytest_clickpen/__init__.py").exists()


def ask(provider, server):
    from tests.fake_server import Say

    with server(Say(calls=(("add", {"a": 2, "b": 3}),)), "It is 5.") as fake:
        model = load_model(f"{provider}:some-model", base_url=fake.url, api_key="")
        outcome = run_sync(ReAct(model, tools=[add]), "2 + 3?", full=True)
    assert [message.text for message in outcome.chain[-2:]] == ["5", "It is 5."]


def openai():
    ask("openai-chat", import_module("tests.fake_openai").FakeOpenAI)


def anthropic():
    ask("anthropic", import_module("tests.fake_anthropic").FakeAnthropic)


def local():
    """No weights are loaded here. The tests do that."""
    for module in ("convert", "files", "server", "worker"):
        import_module(f"clickpen.llm.local.{module}")
    import_module("xllamacpp").CommonParams()


def embeddings():
    for module in ("huggingface_hub", "numpy", "onnxruntime", "tokenizers"):
        import_module(module)


def jsonschema():
    from clickpen.llm import Tool

    echo = Tool.from_schema("echo", "", {"required": ["text"]}, lambda arguments: arguments["text"])
    assert echo.bind('{"text": "hi"}')() == "hi"


def mcp():
    from clickpen.mcp import MCPTools

    with MCPTools([str(COMMAND), "mcp", "use.py:greeter", "--description", "Greets."]) as tools:
        assert run_sync(calling("greeter", {"input": "Hi"}, [*tools]), "Greet me") == "Hello"


def otel():
    (launcher,) = entry_points(group="opentelemetry_instrumentor", name="clickpen")
    launcher.load()().instrument()
    assert run_sync(agent, "2 + 3?") == "5"


def postgres():
    import_module("clickpen.store.postgres")


def schedules():
    clickpen.Schedule("sum", agent, "0 9 * * *", zone="Europe/Oslo", input="2 + 3?")


def temporal():
    import_module("clickpen.temporal").TemporalRuntime(machines=[agent])


def serve():
    command = [COMMAND, "serve", "use.py:agent", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, encoding="utf-8") as server:
        try:
            said = server.stderr.readline()
            url = re.search(r"http://\S+", said)
            assert url, said
            files = {f"/inspector/static/{file.name}": file for file in Path("expected").iterdir()}
            for path, file in (files | {"/": Path("expected/index.html")}).items():
                with build_opener(ProxyHandler({})).open(url[0] + path, timeout=30) as response:
                    assert response.read() == file.read_bytes(), path
        finally:
            server.terminate()


if __name__ == "__main__":
    assert Path(clickpen.__file__).is_relative_to(sys.prefix)
    extra = sys.argv[1] if sys.argv[1:] else "none"
    assert run_sync(calling("add", {"a": 2, "b": 3}), "2 + 3?", store=f"{extra}.db") == "5"
    globals()[extra]()
