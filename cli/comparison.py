"""Prints how two versions compare."""

from typing import TYPE_CHECKING

from .output import print_table

if TYPE_CHECKING:
    from ..calibration_jobs import Recalibration


def print_comparison(result: "Recalibration") -> None:
    for at, block in enumerate(result.describe()):
        if at:
            print()
        if isinstance(block, str):
            print(block)
        else:
            print_table(*block)
