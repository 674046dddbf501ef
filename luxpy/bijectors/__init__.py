"""Invertible layers that also compute the log-determinant of their Jacobian, and normalizing flows built from them."""

from luxpy.bijectors.base import Bijector, with_logabsdet_jacobian
from luxpy.bijectors.containers import Compose, Inverse, Stacked
from luxpy.bijectors.coupling import AffineCoupling, SplineCoupling
from luxpy.bijectors.elementwise import Elementwise
from luxpy.bijectors.fixed import Affine, Exp, Identity, Log, Permute, Sigmoid, Softplus, Tanh
from luxpy.bijectors.flow import Flow

__all__ = [
    "Affine",
    "AffineCoupling",
    "Bijector",
    "Compose",
    "Elementwise",
    "Exp",
    "Flow",
    "Identity",
    "Inverse",
    "Log",
    "Permute",
    "Sigmoid",
    "Softplus",
    "SplineCoupling",
    "Stacked",
    "Tanh",
    "with_logabsdet_jacobian",
]
