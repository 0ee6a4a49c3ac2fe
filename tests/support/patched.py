"""Runs the real command from a script that has patched it, and patches its children alike."""

from laplace_serve.cli.main import main
from laplace_serve.models.base import processes


def run_patched(script):
    patch = f"exec(open({script!r}).read(), {{'__name__': 'patches'}})"
    processes._CHILD = processes._CHILD.replace("\nrun_as_child()", f"\n{patch}\nrun_as_child()")
    main()
