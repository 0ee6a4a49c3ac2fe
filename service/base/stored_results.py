"""Results on disk, which may be older than some of their fields."""

from typing import Any


def with_missing_fields(result: Any) -> Any:
    """What a bundle of that time answers today: no decision, and no reason but the general one."""
    if not isinstance(result, dict) or "ood" not in result or "ood_reasons" in result:
        return result
    return result | {"decision": None, "ood_reasons": ["unfamiliar_content"] * bool(result["ood"])}
