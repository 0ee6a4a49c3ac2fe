"""Results on disk, which may be older than some of their fields."""

from typing import Any


def with_missing_fields(result: Any) -> Any:
    """With what follows from the stored fields. The first had no decision and no reasons."""
    if not isinstance(result, dict) or "ood" not in result or "review_reason" in result:
        return result
    decision = result.get("decision")
    reason = "flagged" if result["ood"] else "low_confidence"
    return result | {
        "decision": decision,
        "ood_reasons": result.get("ood_reasons", ["unfamiliar_content"] * bool(result["ood"])),
        "review_reason": reason if decision == "review" else None,
    }
