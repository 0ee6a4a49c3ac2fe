"""OTEL_* variables that name a plugin which is not installed.

Platforms inject such values, as in OTEL_PROPAGATORS=tracecontext,b3. FastAPI imports
OpenTelemetry's API, which then raises, whether or not anyone wants traces.
"""

import os

_GROUPS = {
    "OTEL_PROPAGATORS": "opentelemetry_propagator",
    "OTEL_PYTHON_CONTEXT": "opentelemetry_context",
    "OTEL_PYTHON_TRACER_PROVIDER": "opentelemetry_tracer_provider",
    "OTEL_PYTHON_METER_PROVIDER": "opentelemetry_meter_provider",
    "OTEL_PYTHON_LOGGER_PROVIDER": "opentelemetry_logger_provider",
}

dropped: list[str] = []  # for a warning, once the log is set up


def drop_missing_plugins() -> None:
    """Takes them out of the environment, for this process and its children."""
    for variable in sorted(_GROUPS.keys() & os.environ.keys()):
        from importlib.metadata import entry_points

        known = entry_points(group=_GROUPS[variable]).names
        if variable == "OTEL_PROPAGATORS":
            known.add("none")
        names = [name.strip() for name in os.environ.pop(variable).split(",") if name.strip()]
        dropped.extend(f"{name!r} in {variable}" for name in names if name not in known)
        if kept := [name for name in names if name in known]:
            os.environ[variable] = ",".join(kept)
