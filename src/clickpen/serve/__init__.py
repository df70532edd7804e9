"""Machines over HTTP, as an ASGI app. docs/serving.md has the routes."""

from clickpen.extras import needing

with needing("serve", "serving"):
    import ag_ui  # noqa: F401
    import fastapi  # noqa: F401
    import graphlay  # noqa: F401

from clickpen.serve.access import Access
from clickpen.serve.app import create_app

__all__ = ["Access", "create_app"]
