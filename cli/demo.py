import shlex
from pathlib import Path
from typing import Annotated

import typer

from .options import Device
from .output import command_line, print_table, print_validation


def demo(
    out: Annotated[
        Path, typer.Option(help="The folder to work in. A second run reuses its model.")
    ] = Path("laplace-demo"),
    host: Annotated[str, typer.Option(help="The address to serve on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="The port to serve on.")] = 8000,
    device: Device = "auto",
    keep_serving: Annotated[
        bool, typer.Option("--serve/--no-serve", help="Leave the server running at the end.")
    ] = True,
) -> None:
    """Train a small ResNet on digits, fit it, show some answers, and serve it."""
    from ..calibration_jobs.demo import prepare_demo
    from ..models.predictor import Predictor

    made = prepare_demo(out, device)
    predictor = Predictor.load(made.bundle, device=device)
    print()
    print_validation(made.manifest)
    print()
    rows = []
    for example in made.examples:
        result = predictor.predict(example)
        flag = f"{'yes' if result['ood'] else 'no'} (p = {result['ood_p_value']:.3f})"
        confidences = (f"{result[key]:.1%}" for key in ("map_confidence", "confidence"))
        rows.append([example.name, result["label"], *confidences, flag])
    print_table(["image", "label", "plain softmax", "laplace-serve", "out of distribution"], rows)
    print("\nConfidence is calibrated for digits. Where the flag says yes, do not trust it.")
    if not keep_serving:
        print(f"\nNext:\n\n  {command_line('serve', made.bundle)}")
        return
    _serve(made.bundle, made.examples[-1], host=host, port=port, device=device)


def _serve(bundle: Path, example: Path, **options: object) -> None:
    from ..service.server import run
    from ..service.settings import load_settings

    def announce(url: str, _: object) -> None:
        print(f"\nReady at {url} (Ctrl-C stops it). Try it from another terminal:")
        upload = shlex.quote(f"file=@{example.absolute()}")
        print(f"\n  curl -F {upload} {url}/v1/predict\n", flush=True)

    run(load_settings(bundle=bundle, **options), announce)
