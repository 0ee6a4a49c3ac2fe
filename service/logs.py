import logging

from .settings import Settings


def set_up_logging(settings: Settings) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", force=True)
    # A server's lines need their time, which the other commands' plain handler leaves out.
    own = logging.getLogger("laplace_serve")
    own.handlers, own.propagate = [], True
    own.setLevel(settings.log_level.upper())
