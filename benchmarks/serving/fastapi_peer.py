"""FastAPI with torch: python -m benchmarks.serving.fastapi_peer FOLDER PORT SETTINGS"""

import asyncio
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse

from .plain import Plain


def create_app() -> FastAPI:
    plain, settings = Plain(Path(sys.argv[1])), json.loads(sys.argv[3])
    forward = plain.torch(settings["threads"], settings["channels_last"])
    # FastAPI's own pool would run 40 calls at once, which only fight for the cores.
    pool = ThreadPoolExecutor(settings["calls"])
    app = FastAPI()

    def classify(data: bytes) -> JSONResponse:
        return JSONResponse(plain.answer(forward(plain.decode(data)[None])[0]))

    @app.post("/predict")
    async def predict(request: Request) -> JSONResponse:
        return await asyncio.wrap_future(pool.submit(classify, await request.body()))

    return app


if __name__ == "__main__":
    uvicorn.run(
        "benchmarks.serving.fastapi_peer:create_app",
        factory=True,
        host="127.0.0.1",
        port=int(sys.argv[2]),
        workers=json.loads(sys.argv[3])["workers"],
        log_level="warning",
        timeout_worker_healthcheck=3600,  # It is paused while others are measured.
    )
