"""OpenTelemetry traces. Only `switch.py` and `plugins.py` may be imported while they are off."""
