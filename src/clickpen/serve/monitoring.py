"""`/health` and `/metrics`. `AuthMiddleware` lets a request for health through without a caller."""

from fastapi import APIRouter, Request, Response

from clickpen import metrics
from clickpen.serve.auth import HEALTH_PATH
from clickpen.serve.context import Ctx
from clickpen.serve.errors import ApiError
from clickpen.serve.schemas import JsonResponse
from clickpen.store import StoreError

router = APIRouter(include_in_schema=False)


@router.api_route(HEALTH_PATH, methods=["GET", "HEAD"])
async def health(request: Request) -> Response:
    try:
        store, _, _ = await request.app.state.runtime.open()
        await store._ping()
    except (ApiError, StoreError, TimeoutError):
        return JsonResponse({"status": "unavailable"}, 503)
    return JsonResponse({"status": "ok"})


@router.get("/metrics")
async def get_metrics(ctx: Ctx) -> Response:
    ctx.require(ctx.access.all_runs, "see metrics, which count the runs of every user")
    host = ctx._runtime._backend.host if ctx._runtime else None
    return Response(await metrics.prometheus_text(ctx.store, host), media_type=metrics.CONTENT_TYPE)
