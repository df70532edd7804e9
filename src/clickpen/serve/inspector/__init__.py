"""The inspector: a web page in `static`, and the routes that only this page uses."""

from clickpen.serve.inspector.routes import router

__all__ = ["router"]
