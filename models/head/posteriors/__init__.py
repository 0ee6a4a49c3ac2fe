"""Gaussian posteriors over the last layer, one structure a file."""

from ...base.backbone import LastLayer
from ...base.choices import Damping, Structure
from ...base.errors import SettingsError
from .base import CurvatureSum, Posterior
from .diag import DiagPosterior, DiagSum, IsotropicSum
from .full import FullPosterior, FullSum
from .kron import FactoredKronPosterior, FeatureCovarianceSum, KronPosterior, KronSum

# `full` stores and reads parameters² numbers for each batch: 18 MB here, and 400 MB at the limit.
_AUTO_FULL_PARAMETERS = 2_100
_MAX_FULL_PARAMETERS = 10_000


def choose_structure(wanted: Structure | None, damping: Damping, layer: LastLayer) -> Structure:
    """Check `wanted` against the layer's size, or for None take the best one that is cheap."""
    parameters = layer.weight.size + (0 if layer.bias is None else layer.bias.size)
    if damping == "factored" and wanted not in (None, "kron"):
        raise SettingsError(
            f"--damping factored applies to Kronecker factors, not to --structure {wanted}. "
            "Use --structure kron, or leave --damping out."
        )
    if wanted == "full" and parameters > _MAX_FULL_PARAMETERS:
        raise SettingsError(
            f"--structure full on {parameters:,} weights needs a {8 * parameters**2 / 1e9:,.1f} GB "
            f"matrix; its limit is {_MAX_FULL_PARAMETERS:,} weights. Use --structure kron."
        )
    if wanted is not None:
        return wanted
    # With more classes, Kronecker factors allow a far wider prior at the same validation NLL.
    is_small = layer.class_count == 2 and parameters <= _AUTO_FULL_PARAMETERS
    return "full" if is_small and damping == "exact" else "kron"


def curvature_sum(structure: Structure, damping: Damping, layer: LastLayer) -> CurvatureSum:
    logits, features = layer.weight.shape
    has_bias = layer.bias is not None
    if structure == "kron":
        return KronSum(logits, features, has_bias, factored=damping == "factored")
    return {
        "full": FullSum,
        "diag": DiagSum,
        "isotropic": IsotropicSum,
        "feature-covariance": FeatureCovarianceSum,
    }[structure](logits, features, has_bias)


def posterior_type(structure: Structure, damping: Damping) -> type[Posterior]:
    if structure == "full":
        return FullPosterior
    if structure in ("diag", "isotropic"):
        return DiagPosterior
    return FactoredKronPosterior if damping == "factored" else KronPosterior
