import re
import subprocess
import sys

import pytest

from clickpen.llm.errors import ModelError
from clickpen.llm.model import Model
from clickpen.llm.names import load_model


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("openai:gpt-x", "OpenAIResponses('gpt-x')"),
        ("anthropic:claude-x", "Anthropic('claude-x')"),
        ("ollama:qwen3:8b", "Ollama('qwen3:8b')"),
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
        ("local", {"client": object()}, "no client"),
        ("local", {"fallback": "acme:big"}, "unknown model 'acme:big'"),
        ("openai:m", {"previous_response_id": "r"}, "cannot be an option"),
        ("anthropic:m", {"system": "Be brief."}, "cannot be an option"),
        ("anthropic:m", {"timeout": 5}, "set it on your own client"),
        ("anthropic:m", {"prefill": "It is"}, r"chain\.prefill"),
        ("anthropic:m", {"schema_prompt": "JSON, please"}, "where the schema goes"),
        ("ollama:m", {"num_ctx": 9000}, "would ignore .* OLLAMA_CONTEXT_LENGTH"),
        ("ollama:m", {"max_completion_tokens": 9}, "would ignore .* use max_tokens"),
        ("ollama:m", {"tool_choice": "required"}, "would ignore"),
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
for module in "openai anthropic httpx2 xllamacpp huggingface_hub gguf numpy filelock tqdm".split():
    sys.modules[module] = None
from clickpen.llm.chain import Chain
from clickpen.llm.errors import ModelError
from clickpen.llm.names import load_model
for model in map(load_model, ["openai:m", "openai-chat:m", "ollama:m", "anthropic:m", "local"]):
    try:
        asyncio.run(model.complete(Chain().user("Hi")))
    except ModelError as error:
        print(error)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stderr == ""
    extras = re.findall(r'pip install "clickpen\[(\w+)\]"', done.stdout)
    assert extras == ["openai", "openai", "openai", "anthropic", "local"]


def test_loading_a_model_imports_no_sdk():
    program = """
import sys
from clickpen import load_model
for name in "openai:m", "openai-chat:m", "ollama:m", "anthropic:m", "local":
    load_model(name, max_concurrent=2, fallback="local")
print(sys.modules.keys() & {"openai", "anthropic", "httpx2", "xllamacpp"})
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
