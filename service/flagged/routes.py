"""The routes under /v1/flagged. They are plain functions, so they run on FastAPI's threads."""

from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import Depends, FastAPI, Query
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from ..errors import quoted
from . import replies
from .errors import StoreUnavailableError, UnknownImageError
from .export import export
from .records import MEDIA_TYPES, Record, Selection
from .replies import FlaggedDeletion, FlaggedImage, FlaggedList, Page
from .service import Flagged
from .store import Store

# The files come from whoever may call the server: a browser must only ever show them as pictures.
_FILE_HEADERS = {
    "X-Content-Type-Options": "nosniff",
    "Content-Security-Policy": "default-src 'none'; sandbox",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}


async def _current_store(request: Request) -> AsyncIterator[Store]:
    flagged: Flagged = request.app.state.flagged
    await flagged.catch_up()
    try:
        yield flagged.store
    except OSError as error:
        raise StoreUnavailableError(
            f"The flagged store cannot be used: {error.strerror}. Check its volume."
        ) from None


Current = Annotated[Store, Depends(_current_store)]
Chosen = Annotated[Selection, Query()]


def add_flagged_routes(app: FastAPI, flagged: Flagged) -> None:
    app.state.flagged = flagged

    @app.get("/v1/flagged", **replies.LIST)
    def list_images(store: Current, page: Annotated[Page, Query()]) -> FlaggedList:
        entries = store.select(page)
        ids = [entry.id for entry in entries[page.offset :][: page.limit]]
        images = [_reply(store, id, record) for id in ids if (record := store.record(id))]
        return FlaggedList(total=len(entries), images=images)

    @app.delete("/v1/flagged", **replies.DELETE_ALL)
    def delete_all(store: Current, selection: Chosen) -> FlaggedDeletion:
        return FlaggedDeletion(deleted=sum(store.delete(e.id) for e in store.select(selection)))

    @app.get("/v1/flagged.zip", response_class=Response, **replies.EXPORT)
    def export_images(store: Current, selection: Chosen) -> Response:
        headers = _FILE_HEADERS | {"Content-Disposition": 'attachment; filename="flagged.zip"'}
        return StreamingResponse(export(store, selection), 200, headers, "application/zip")

    @app.get("/v1/flagged/{id}", **replies.GET)
    def get(store: Current, id: str) -> FlaggedImage:
        if not (record := store.record(id)):
            raise _unknown(id)
        return _reply(store, id, record)

    @app.get("/v1/flagged/{id}/image", response_class=Response, **replies.IMAGE)
    def get_image(store: Current, id: str) -> Response:
        if not ((record := store.record(id)) and (image := store.image(id, record))):
            raise _unknown(id)
        name = {"Content-Disposition": f'inline; filename="{id}.{record.suffix}"'}
        return Response(image, 200, _FILE_HEADERS | name, MEDIA_TYPES[record.suffix])

    @app.delete("/v1/flagged/{id}", status_code=204, response_class=Response, **replies.DELETE)
    def delete(store: Current, id: str) -> None:
        if not store.delete(id):
            raise _unknown(id)


def _reply(store: Store, id: str, record: Record) -> FlaggedImage:
    label = store.label(id)
    return FlaggedImage(
        id=id,
        time=record.time,
        source=record.source or None,
        true_label=label and label.name,
        true_class_index=label and label.class_index,
        result=record.result,
    )


def _unknown(id: str) -> UnknownImageError:
    return UnknownImageError(
        f"No flagged image has the id {quoted(id)}. It may have expired or been deleted. "
        "GET /v1/flagged lists what there is."
    )
