"""Offline work: train a network, fit or update a bundle, and score data with it."""

import lazy_loader

# __init__.pyi lists the names. With a `__dir__`, `help()` would fetch `Cooling`, which needs torch.
__getattr__, _, __all__ = lazy_loader.attach_stub(__name__, __file__)
