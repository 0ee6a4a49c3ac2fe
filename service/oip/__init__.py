"""The Open Inference Protocol, version 2, over REST."""

from fastapi import FastAPI

from ..core import Core


def add_inference_routes(app: FastAPI, core: Core) -> None:
    pass
