"""An ASGI app that serves machines over HTTP. docs/serving.md lists the routes."""

from clickpen.extras import requires_extra

with requires_extra("serve", "serving"):
    import ag_ui  # noqa: F401
    import fastapi  # noqa: F401
    import graphlay  # noqa: F401

from clickpen.serve.app import create_app
from clickpen.serve.auth import Access

__all__ = ["Access", "create_app"]
