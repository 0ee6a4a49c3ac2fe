"""The Open Inference Protocol, version 2, over gRPC.

`transport.py` hands each call to the ASGI application, as the POST that it is on the wire. So keys,
limits, metrics, the log and the drain are those of HTTP. `routes.py` answers it there.
"""
