"""The Open Inference Protocol, version 2, over REST."""

from .routes import add_inference_routes

__all__ = ["add_inference_routes"]
