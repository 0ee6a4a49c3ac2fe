"""The `serve` command, whose options are made from the server's settings."""

from collections.abc import Iterator
from inspect import Parameter, Signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

import typer
from pydantic import ByteSize

from ..service.base.settings import Settings, load_settings

if TYPE_CHECKING:
    from ..service.registry.catalog import Models


def serve(**options: Any) -> None:
    """Serve a bundle, or a repository of models and versions, over HTTP.

    Each option is also an environment variable: --max-pixels is LAPLACE_SERVE_MAX_PIXELS.
    An option beats its variable. A SIZE takes a unit, as in 20MB or 1GiB.
    """
    settings = load_settings(**options)  # Before the slow import, to fail early.

    from ..service.server.run import run

    run(settings, lambda url, grpc, models: _announce(url, grpc, models, settings))


def _parameters() -> Iterator[Parameter]:
    """One for each setting. All default to None, so that the environment has its turn."""
    help = "Serve this bundle or repository, from a folder or s3://. Or set LAPLACE_SERVE_BUNDLE."
    argument = Annotated[Path | None, typer.Argument(help=help, show_default=False)]
    yield Parameter("bundle", Parameter.KEYWORD_ONLY, default=None, annotation=argument)
    for name, field in Settings.model_fields.items():
        if isinstance(extra := field.json_schema_extra, dict):
            kinds = (field.annotation, *get_args(field.annotation))
            kind = next((each for each in (bool, int, float, Path) if each in kinds), str)
            option = typer.Option(
                help=f"{field.description}  [default: {extra['shown'] or field.default}]",
                show_default=False,
                rich_help_panel=str(extra["panel"] or "Options"),
                metavar="SIZE" if ByteSize in kinds else None,
            )
            annotation = Annotated[kind | None, option]
            yield Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


# Typer reads a command's options from its signature.
serve.__signature__ = Signature(list(_parameters()))  # pyright: ignore[reportFunctionMemberAccess]


def _announce(url: str, grpc: str | None, models: "Models", settings: Settings) -> None:
    for predictor in models:
        engine = predictor.engine
        typer.echo(f"{predictor.name} {predictor.version}: {engine.name} on {engine.device}")
    if grpc:
        typer.echo(f"gRPC at {grpc}")
    typer.echo(f"Ready at {url} (API documentation at /docs). Try:")
    route = "/v1" if models.default_name else f"/v1/models/{next(iter(models)).name}"
    key = " -H 'X-API-Key: KEY'" if settings.accepted_keys else ""
    typer.echo(f"  curl{key} -F file=@photo.jpg {url}{route}/predict")
