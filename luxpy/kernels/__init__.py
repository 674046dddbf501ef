"""The arithmetic of the layers, as functions from arrays to arrays."""

from luxpy.kernels.attention import scaled_dot_product_attention
from luxpy.kernels.conv import fused_conv_bias_activation
from luxpy.kernels.fused import bias_activation, fused_dense_bias_activation
from luxpy.kernels.masks import alpha_dropout, dropout
from luxpy.kernels.native.library import native_status
from luxpy.kernels.normalization import batch_norm, group_norm, instance_norm, layer_norm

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
