import subprocess
import sys

import pytest

from clickpen.llm.errors import ModelError
from clickpen.llm.model import Model
from clickpen.llm.names import load_model


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("openai-chat:gpt-x", "OpenAIChat('gpt-x')"),
        ("openai-chat:org/llama:8b", "OpenAIChat('org/llama:8b')"),
        ("local", "LocalModel('HuggingFaceTB/SmolLM2-1.7B-Instruct')"),
        ("local:owner/repo", "LocalModel('owner/repo')"),
        ("local:owner/repo/q4.gguf", "LocalModel('owner/repo/q4.gguf')"),
        ("local:not-there-yet.gguf", "LocalModel('not-there-yet.gguf')"),
    ],
)
def test_each_form_of_name_gives_its_model(name, shown):
    model = load_model(name)
    assert isinstance(model, Model)
    assert repr(model) == shown


def test_the_default_is_local_even_with_a_key_in_the_environment(monkeypatch):
    monkeypatch.delenv("CLICKPEN_MODEL", raising=False)
    monkeypatch.setenv("OPENAI_API_KEY", "sk-lying-around")
    assert repr(load_model()) == repr(load_model("local"))


def test_the_environment_names_the_default(monkeypatch):
    monkeypatch.setenv("CLICKPEN_MODEL", "openai-chat:mine")
    assert repr(load_model()) == "OpenAIChat('mine')"
    assert repr(load_model("local:a.gguf")) == "LocalModel('a.gguf')"


@pytest.mark.parametrize("name", ["gpt-x", "acme:big", "openai-chat", "openai-chat:", "local:", ""])
def test_an_unknown_name_is_answered_with_the_known_forms(name):
    with pytest.raises(ModelError, match=r"^unknown model .*openai-chat:NAME.*local:FILE\.gguf$"):
        load_model(name)


@pytest.mark.parametrize(
    ("name", "options", "said"),
    [
        ("local", {"base_url": "http://localhost/v1"}, "name the model openai-chat:NAME"),
        ("local", {"api_key": "k"}, "takes no base URL or key"),
        ("local", {"threads": 0}, "threads must be from 1"),
        ("local", {"context_size": "big"}, "context_size must be from 256"),
        ("local", {"prompt": "Be brief."}, "prompt must be a"),
        ("openai-chat:m", {"base_url": "localhost:8000"}, "base URL is not valid"),
        ("openai-chat:m", {"base_url": "http://localhost:port"}, "base URL is not valid"),
        ("openai-chat:m", {"stream": False}, "'stream' cannot be an option"),
        ("openai-chat:m", {"seed": object()}, "'seed' .* must be JSON"),
    ],
)
def test_a_wrong_option_is_refused_at_once(name, options, said):
    with pytest.raises(ModelError, match=said):
        load_model(name, **options)


def test_a_model_shows_no_key():
    model = load_model("openai-chat:m", api_key="sk-secret", base_url="http://me:secret@localhost")
    assert "secret" not in f"{model!r} {model}"


def test_without_its_extra_a_model_loads_and_its_first_use_names_the_extra():
    program = """
import asyncio, sys
for module in "openai httpx2 xllamacpp huggingface_hub gguf numpy filelock tqdm".split():
    sys.modules[module] = None
from clickpen.llm.chain import Chain
from clickpen.llm.errors import ModelError
from clickpen.llm.names import load_model
for model in [load_model("openai-chat:m"), load_model("local")]:
    try:
        asyncio.run(model.complete(Chain().user("Hi")))
    except ModelError as error:
        print(error)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stderr == ""
    first, second = done.stdout.splitlines()
    assert 'pip install ".[openai]"' in first
    assert 'pip install ".[local]"' in second
