"""What the real command line and settings make of a container's arguments and variables."""

import os
from unittest import mock

import typer

from laplace_serve.cli.main import app
from laplace_serve.service.base.settings import load_settings
from laplace_serve.service.server import connections


def parsed(arguments):
    """The options of a command line, which is not run."""
    name, *rest = arguments
    return typer.main.get_command(app).commands[name].make_context(name, rest).params


def settings_of(arguments, variables):
    assert arguments[0] == "serve"
    with mock.patch.dict(os.environ, variables, clear=True):
        return load_settings(**parsed(arguments))


def seconds_to_stop(settings):
    return settings.shutdown_grace + settings.drain_timeout + connections.LAST_REPLY_SECONDS
