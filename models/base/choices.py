"""The values of each named option. Free of imports, so that `--help` is quick."""

from typing import Literal

Structure = Literal["full", "kron", "diag", "isotropic", "feature-covariance"]
Damping = Literal["exact", "factored"]
Link = Literal["shared", "probit", "mc"]
PriorRule = Literal["nll", "marglik", "mmc"]
Signal = Literal[
    "confidence",
    "logit",
    "snr",
    "boundary",
    "mahalanobis",
    "stages",
    "peak",
    "relative_mahalanobis",
    "pixels",
]
OodScore = Literal["fused", Signal]
Decision = Literal["accept", "review"]
GuardState = Literal["trusted", "source_changed", "errors_over_budget"]
ReviewReason = Literal["errors_over_budget", "source_changed", "flagged", "low_confidence"]
Reason = Literal[
    "darker",
    "brighter",
    "low_contrast",
    "blurrier",
    "noisier",
    "colour_shift",
    "blank",
    "unfamiliar_content",
]
Precision = Literal["float32", "float16"]
EngineName = Literal["auto", "onnxruntime", "torch"]

CoolingMode = Literal["last-layer", "distributed", "periodic"]
Optimizer = Literal["adam", "sgd"]
Schedule = Literal["none", "piecewise", "cosine", "exponential-fast", "exponential-slow", "linear"]
Objective = Literal["plain", "ceda", "acet"]
Augmentation = Literal["none", "crop", "crop-flip"]

MAX_PIXELS = 120_000_000  # of one image, by default
