"""The names of the methods, and the mark by which the application knows a call of one."""

SERVICE = "inference.GRPCInferenceService"
HEALTH_SERVICE = "grpc.health.v1.Health"

METHODS = {
    SERVICE: (
        "ServerLive",
        "ServerReady",
        "ServerMetadata",
        "ModelReady",
        "ModelMetadata",
        "ModelInfer",
    ),
    HEALTH_SERVICE: ("Check", "Watch"),
}
INFER = f"/{SERVICE}/ModelInfer"
WATCH = f"/{HEALTH_SERVICE}/Watch"  # the one that replies with a stream
IS_GRPC = "laplace_serve.is_grpc"  # in the ASGI scope
