import shlex
from pathlib import Path
from typing import Annotated

import typer

from .options import Device
from .output import command_line, print_table, print_validation
from .serve import serve


def demo(
    out: Annotated[Path, typer.Option(help="The folder to work in.")] = Path("laplace-demo"),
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
    if not keep_serving:
        print(f"\nNext:\n\n  {command_line('serve', made.bundle)}")
        return
    upload = shlex.quote(f"file=@{made.examples[-1]}")
    print("\nTry it from another terminal, and stop it with Ctrl-C:")
    print(f"\n  curl -F {upload} http://127.0.0.1:{port}/v1/predict\n", flush=True)
    serve(made.bundle, host=host, port=port, device=device)
