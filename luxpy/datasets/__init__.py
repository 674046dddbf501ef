"""Generators of synthetic data sets, so that no example needs a download.

Each generator returns NumPy arrays, and the same arguments give the same data. Real numbers are float32 unless you pass
another `dtype`.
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
