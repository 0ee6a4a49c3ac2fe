"""The routes under /v1/jobs."""
