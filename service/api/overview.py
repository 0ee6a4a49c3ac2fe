"""All that the page /overview shows."""

from typing import Annotated

from fastapi import APIRouter, Query
from starlette.requests import Request

from ..base.settings import Settings
from ..http.access import is_insider
from ..http.openapi import error_replies
from ..http.responses import public_prefix
from ..monitoring.overview import Overseer, Overview

_SERVER = Query(
    description="This server's address, for the commands. By default as the request names it.",
    pattern=r"^https?://[!-~]+$",
    max_length=2000,
)
_LIMIT = Query(description="The most sources of each model.", ge=1, le=1000)


def routes(settings: Settings, overseer: Overseer) -> APIRouter:
    router = APIRouter(tags=["models"], responses=error_replies(422))

    @router.get("/v1/overview", operation_id="get_overview")
    async def get_overview(
        request: Request,
        server: Annotated[str | None, _SERVER] = None,
        limit: Annotated[int, _LIMIT] = 50,
    ) -> Overview:
        """How each source of each model is doing on this replica, and what to do next."""
        own = f"{request.url.scheme}://{request.url.netloc}{public_prefix(request.scope)}"
        tells_folders = is_insider(request.scope, settings)
        return await overseer.overview(server or own, limit, tells_folders=tells_folders)

    return router
