"""The inspector: a page, in `static`, and the routes that only it needs."""

from clickpen.serve.inspector.routes import router

__all__ = ["router"]
