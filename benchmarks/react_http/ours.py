"""clickpen's turn."""

from benchmarks.react.ours import agent
from benchmarks.react.trial import Run
from benchmarks.react_http.trial import MODEL
from clickpen import load_model


def clickpen(url: str, turns: int) -> Run:
    return agent(load_model(f"openai-chat:{MODEL}", base_url=url, api_key="unused"), turns)
