"""Calibrated confidence and an out-of-distribution flag for a deployed image classifier.

`fit` writes a bundle, `evaluate` measures it, and `update` repairs it from a few labels. `score`
and `Predictor` run a bundle in this process, and `Client` talks to `laplace-serve serve`.
"""

import lazy_loader

__version__ = "0.2.0"

# __init__.pyi lists the names. Each is imported on first use, with only the packages that it needs.
__getattr__, _, __all__ = lazy_loader.attach_stub(__name__, __file__)
# It needs torch, so `import *` and `help()` must not fetch it.
__all__.remove("train")
__dir__ = __all__.copy
