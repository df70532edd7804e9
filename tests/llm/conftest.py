import os

import pytest


@pytest.fixture(autouse=True)
def no_provider_settings(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("OPENAI_", "ANTHROPIC_", "OLLAMA_", "AZURE_", "AWS_")):
            monkeypatch.delenv(name)
