"""laplace-serve against other servers and the bare engine."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
