"""Tests for the layers and bijectors that you write. The built-in layers and bijectors are tested with them too."""

from luxpy.testing.bijectors import check_bijector
from luxpy.testing.layers import check_layer

__all__ = ["check_bijector", "check_layer"]
