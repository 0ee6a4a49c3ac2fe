"""The verdict on a model's candidate."""

from fastapi import APIRouter

from ..http.openapi import error_replies
from ..monitoring.candidates.monitor import CandidateMonitor
from ..monitoring.candidates.report import CandidateReport
from ..registry.catalog import Models


def routes(models: Models, candidates: CandidateMonitor) -> APIRouter:
    errors = error_replies(422, own={404: "There is no such model, or it has no candidate."})
    router = APIRouter(tags=["models"], responses=errors)

    @router.get("/v1/models/{name}/candidate", operation_id="judge_candidate")
    async def judge_candidate(name: str) -> CandidateReport:
        """How the candidate compares with the serving version, on this replica's live images."""
        await candidates.read_stored_labels()
        return candidates.report(models.rollout(name))

    return router
