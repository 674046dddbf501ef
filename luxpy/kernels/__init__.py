"""The computations of the layers, as functions from arrays to arrays.

Use them to write your own layers. They take the weights as plain arguments, and they have no params or state.
"""

from luxpy.kernels.native.library import native_status
from luxpy.kernels.public import (
    alpha_dropout,
    batch_norm,
    bias_activation,
    dropout,
    fused_conv_bias_activation,
    fused_dense_bias_activation,
    group_norm,
    instance_norm,
    layer_norm,
    scaled_dot_product_attention,
)

__all__ = [
    "alpha_dropout",
    "batch_norm",
    "bias_activation",
    "dropout",
    "fused_conv_bias_activation",
    "fused_dense_bias_activation",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "native_status",
    "scaled_dot_product_attention",
]
