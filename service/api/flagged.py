"""The routes under /v1/flagged. They are plain functions, so they run on FastAPI's threads."""

from collections.abc import AsyncIterator, Iterable, Mapping
from datetime import datetime
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query
from pydantic import BaseModel, Field
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response, StreamingResponse

from ...models.images.memory import Budget
from ...models.results import Prediction
from ..base.settings import Settings
from ..http.responses import FILE, error_replies
from ..http.uploads import each_parameter_once
from ..monitoring.feedback import Labeller
from ..monitoring.flagged.export import PREVIEW_TYPES, export, export_name, preview
from ..monitoring.flagged.images import FlaggedImages, StoreState
from ..monitoring.flagged.records import (
    MEDIA_TYPES,
    NONE_OF_THESE,
    Entry,
    KeptFor,
    Selection,
    StoreUnavailableError,
)
from ..monitoring.flagged.store import FlaggedSummary, Store, unknown_image
from ..registry.catalog import Models

_ERRORS = {
    404: "There is no such image, or the server keeps none.",
    503: "The store's folder cannot be read or changed.",
}
_MIXED = error_replies(own={409: "It would mix several models, or several versions' labels."})
_UNSEEN = error_replies(own={409: "More labels would go than `max_labels`."})
# The files come from whoever may call the server: a browser must only ever show them as pictures.
_FILE_HEADERS = {
    "X-Content-Type-Options": "nosniff",
    "Content-Security-Policy": "default-src 'none'; sandbox",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class _Page(Selection):
    limit: int = Field(100, ge=1, le=1000)
    offset: int = Field(0, ge=0)


class _Labeller(BaseModel, extra="forbid"):
    labeller: Labeller = Field("", description="Each name gets other images.")


class _LabelsSeen(BaseModel, extra="forbid"):
    max_labels: int | None = Field(
        None, ge=0, description="How many labels you saw. If more would go, 409, and nothing does."
    )


class _Deletion(Selection, _LabelsSeen):
    pass


class _NextQuery(Selection, _Labeller):
    count: int = Field(1, ge=1, le=100)


_Filters = Annotated[Selection, Query()]


class FlaggedImage(BaseModel):
    id: str = Field(description="The prediction's.")
    time: datetime
    source: str | None
    kept_for: list[KeptFor] = Field(description="Why the store has it.")
    true_label: str | None = Field(description="From feedback, and null without it.")
    true_class_index: int | None = Field(description="Null also for a class that the model lacked.")
    none_of_these: bool = Field(description="Whether feedback says that it is of no class.")
    labelled_at: datetime | None
    labelled_by: str | None
    skipped: bool = Field(description="Somebody passed over it, and it has no label.")
    counts_as_sample: bool = Field(description="It has a label, and nobody picked it for that.")
    result: Prediction = Field(description="As the caller got it.")


class FlaggedList(BaseModel):
    total: int = Field(description="How many images match, on all pages.")
    images: list[FlaggedImage] = Field(description="The newest first.")


class NextImages(BaseModel):
    images: list[FlaggedImage] = Field(description="In the order in which to label them.")
    remaining: int = Field(description="How many that match await a label, these included.")


class NewClasses(BaseModel):
    classes: list[str] = Field(description="That labels name and their model lacks, in order.")


class FlaggedDeletion(BaseModel):
    deleted: int


def routes(settings: Settings, models: Models, flagged: FlaggedImages, budget: Budget) -> APIRouter:
    router = APIRouter(
        prefix="/v1/flagged",
        tags=["feedback"],
        dependencies=[Depends(each_parameter_once)],
        responses=error_replies(422, 500, own=_ERRORS),
        generate_unique_id_function=lambda route: route.name,
    )

    async def current_store() -> AsyncIterator[Store]:
        try:
            if not await flagged.catch_up():  # Then pass the queue, or learn why it failed.
                await run_in_threadpool(flagged.store.catch_up)
            yield flagged.store
        except OSError as error:
            raise StoreUnavailableError(
                f"The flagged store cannot be used: {error.strerror}. Check its volume."
            ) from None

    current = Depends(current_store)

    def serving_classes(model: str) -> tuple[str, ...]:
        serving = next((each for each in models if each.name == model), None)
        return serving.manifest.with_all_classes().classes if serving else ()

    @router.get("", summary="List the flagged images")
    def list_flagged(page: Annotated[_Page, Query()], store: Store = current) -> FlaggedList:
        entries, total = store.select(page, page.offset, page.limit)
        return FlaggedList(total=total, images=_replies(store, entries))

    @router.post("/next", summary="Take the next images to label")
    def take_next_flagged(
        turn: Annotated[_NextQuery, Query()], store: Store = current
    ) -> NextImages:
        """They are held for this labeller for ten minutes. Asking again gives those first."""
        entries, remaining = store.hand_out(turn, turn.labeller, turn.count)
        return NextImages(images=_replies(store, entries), remaining=remaining)

    @router.get("/state", summary="What the store holds, and whether it takes more")
    async def get_flagged_state() -> StoreState:
        """It also answers while the store's disk fails."""
        await flagged.catch_up()
        return flagged.state()

    @router.delete("", summary="Delete all flagged images that match", responses=_UNSEEN)
    def delete_all_flagged(
        deletion: Annotated[_Deletion, Query()], store: Store = current
    ) -> FlaggedDeletion:
        return FlaggedDeletion(deleted=store.delete_all(deletion, deletion.max_labels))

    @router.get(".zip", summary="Download images as DATA", **_file(["application/zip"], _MIXED))
    def export_flagged(selection: _Filters, store: Store = current) -> Response:
        name = {"Content-Disposition": f'attachment; filename="{export_name(selection)}"'}
        pieces = export(store, selection, serving_classes)
        return StreamingResponse(pieces, 200, _FILE_HEADERS | name, "application/zip")

    @router.get("/summary", summary="Count the images that match, and their labels")
    def summarise_flagged(selection: _Filters, store: Store = current) -> FlaggedSummary:
        return store.summary(selection)

    @router.get("/new-classes", summary="The classes that only labels have so far")
    def list_new_classes(selection: _Filters, store: Store = current) -> NewClasses:
        named = store.new_classes(selection)
        lacking = {name for model, name in named if name not in serving_classes(model)}
        return NewClasses(classes=sorted(lacking))

    @router.get("/{id}", summary="A flagged image's result and true label")
    def get_flagged(id: str, store: Store = current) -> FlaggedImage:
        if not (replies := _replies(store, filter(None, [store.get(id)]))):
            raise unknown_image(id)
        return replies[0]

    @router.post("/{id}/skip", summary="Pass over an image", status_code=204)
    def skip_flagged(id: str, who: Annotated[_Labeller, Query()], store: Store = current) -> None:
        """In the random sample, it then widens the intervals."""
        store.skip(id, who.labeller)

    @router.delete("/{id}/skip", summary="Undo a skip", status_code=204)
    def unskip_flagged(id: str, who: Annotated[_Labeller, Query()], store: Store = current) -> None:
        store.skip(id, who.labeller, is_skipped=False)

    @router.get("/{id}/image", summary="The uploaded file", **_file(MEDIA_TYPES.values()))
    def get_flagged_image(id: str, store: Store = current) -> Response:
        record, image = store.file(id)
        name = {"Content-Disposition": f'inline; filename="{id}.{record.suffix}"'}
        return Response(image, 200, _FILE_HEADERS | name, MEDIA_TYPES[record.suffix])

    picture = _file(PREVIEW_TYPES.values(), error_replies(413))

    @router.get("/{id}/preview", summary="The image as any browser can show it", **picture)
    def get_flagged_preview(id: str, store: Store = current) -> Response:
        content, media_type = preview(store.file(id)[1], settings.max_pixels, budget)
        return Response(content, 200, _FILE_HEADERS, media_type)

    @router.delete("/{id}", summary="Delete one flagged image", status_code=204, responses=_UNSEEN)
    def delete_flagged(
        id: str, seen: Annotated[_LabelsSeen, Query()], store: Store = current
    ) -> None:
        store.delete(id, seen.max_labels)

    return router


def _file(media_types: Iterable[str], errors: Mapping[int | str, Any] = {}) -> dict[str, Any]:
    """The description of a route that answers with a file."""
    content = {media_type: {"schema": FILE} for media_type in media_types}
    replies = {200: {"description": "The file.", "content": content}, **errors}
    return {"response_class": Response, "responses": replies}


def _replies(store: Store, entries: Iterable[Entry]) -> list[FlaggedImage]:
    return [
        FlaggedImage(
            id=entry.id,
            time=record.time,
            source=entry.source or None,
            kept_for=list(entry.kept_for),
            true_label=entry.label and entry.label.name,
            true_class_index=entry.label and entry.label.class_index,
            none_of_these=entry.label == NONE_OF_THESE,
            labelled_at=entry.label and entry.label.time,
            labelled_by=entry.label and entry.label.labeller,
            skipped=entry.marks.is_skipped and not entry.label,
            counts_as_sample=store.counts_as_sample(entry.id),
            result=record.result,
        )
        for entry in entries
        if (record := store.record(entry.id))
    ]
