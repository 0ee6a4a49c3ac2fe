"""BLAS counts the machine's cores. In a container, threads beyond its quota throttle them all."""

from collections.abc import Iterator
from contextlib import contextmanager

from threadpoolctl import threadpool_info, threadpool_limits

from ...models.engines import available_cpus


@contextmanager
def within_cpu_quota() -> Iterator[None]:
    """Never raises a count that the user has set lower, and puts each back at the end."""
    counts = [each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"]
    with threadpool_limits(min([available_cpus(), *counts]), user_api="blas"):
        yield
