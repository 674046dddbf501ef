"""Generators of data sets, so that no example needs a download.

Each returns NumPy arrays, float32 unless `dtype` says otherwise, and gives the same ones for the same `seed`.
"""

from luxpy.datasets.equations import OperatorData, antiderivative, burgers, diffusion_reaction
from luxpy.datasets.fields import gaussian_random_field
from luxpy.datasets.porous import darcy
from luxpy.datasets.sequences import spirals

__all__ = [
    "OperatorData",
    "antiderivative",
    "burgers",
    "darcy",
    "diffusion_reaction",
    "gaussian_random_field",
    "spirals",
]
