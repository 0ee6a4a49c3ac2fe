"""Long batch scoring that outlives the process. docs/http.md describes it."""

from .routes import add_job_routes
from .service import Jobs

__all__ = ["Jobs", "add_job_routes"]
