"""Machines over HTTP, as an ASGI app. docs/serving.md has the routes."""

try:
    import ag_ui  # noqa: F401
    import fastapi  # noqa: F401
    import graphlay  # noqa: F401
except ImportError as error:
    raise ImportError("serving needs: pip install 'clickpen[serve]'") from error

from clickpen.serve.access import Access
from clickpen.serve.app import create_app

__all__ = ["Access", "create_app"]
