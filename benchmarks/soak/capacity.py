"""The server's capacity, and what it still delivers when it is offered several times as much."""

from collections.abc import Sequence

from ..light_client import Plan, WrongReplyError, send_load

QUEUE_IMAGES = 128
OVERLOAD = 3
_TARGET = 2 / 3
_MOST_CONNECTIONS = 1024


def measure_capacity(port: int, images: Sequence[tuple[bytes, int]], seconds: float) -> float:
    """Prints both figures, and gives the capacity. The load is good single images and no more."""

    def at_full_load() -> float:
        # As many waiting clients as keep the batches full and are never refused.
        return len(send_load(Plan(port, images, QUEUE_IMAGES // 2, seconds / 2)).latencies)

    if not (before := at_full_load()):
        raise WrongReplyError(f"Nothing was answered in {seconds / 2:g} s. Run for longer.")
    rate = OVERLOAD * before / (seconds / 2)
    overloaded = send_load(Plan(port, images, _MOST_CONNECTIONS, seconds, rate))
    # Half before and half after, so that a machine that slows down does not bend the share.
    capacity = (before + at_full_load()) / seconds
    offered, delivered = overloaded.offered / seconds, len(overloaded.latencies) / seconds
    share = delivered / capacity
    print(f"Capacity: {capacity:.0f} images/s")
    print(
        f"Offered {offered / capacity:.2f} times that, it delivers {delivered:.0f}: {share:.2f} of "
        f"its capacity. The target of {_TARGET:.2f} is {'met' if share >= _TARGET else 'missed'}.",
        flush=True,
    )
    return capacity
