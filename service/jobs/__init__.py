from contextlib import asynccontextmanager


class Jobs:
    def __init__(self, core): ...

    @asynccontextmanager
    async def running(self):
        yield


def add_job_routes(app, jobs): ...
