"""Converting between luxpy layers and Flax modules, and exporting models so that they run without luxpy.

Flax is imported only when `FlaxLayer` or `to_flax` is called.
"""

from luxpy.interop.exporting import export
from luxpy.interop.flax import FlaxLayer, to_flax

__all__ = ["FlaxLayer", "export", "to_flax"]
