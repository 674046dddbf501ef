"""The native convolution, with no groups."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax

from luxpy.core.checks.windows import Pairs, Sizes, spans
from luxpy.kernels.native import library
from luxpy.kernels.native.operations import Arrays, Moving, Shapes


@dataclasses.dataclass(frozen=True)
class ConvKernel:
    """Its inputs are x and the weight. The formula is called as `formula(options, x, weight)`."""

    formula: Callable[..., jax.Array]
    options: Any
    stride: Sizes
    padding: Pairs
    dilation: Sizes
    lanes: int

    @staticmethod
    def is_faster(out_features: int) -> bool:
        """With very few output features, most of each vector would be empty."""
        return out_features >= 4

    def plain(self, *inputs: jax.Array) -> Arrays:
        return [self.formula(self.options, *inputs)]

    def output_shapes(self, inputs: Sequence[Any]) -> Shapes:
        x, weight = inputs
        return [(x.shape[0], *self._output_space(x, weight), weight.shape[-1])]

    def kept_shapes(self, inputs: Sequence[Any]) -> Shapes:
        return []

    def forward(self, inputs: Arrays, *, keeps: bool) -> Arrays:
        settings = [*self._settings(*inputs), False, False, False]
        return library.call("luxpy_conv", settings, inputs, self.output_shapes(inputs))

    def backward(self, inputs: Arrays, kept: Arrays, cotangents: Arrays, moving: Moving) -> Arrays:
        settings = [*self._settings(*inputs), True, 0 in moving, 1 in moving]
        return library.call("luxpy_conv", settings, [*inputs, *cotangents], [inputs[at].shape for at in moving])

    def _output_space(self, x: jax.Array, weight: jax.Array) -> list[int]:
        axes = zip(x.shape[1:-1], self.padding, spans(weight.shape[:-2], self.dilation), self.stride, strict=True)
        return [(size + sum(pair) - span) // stride + 1 for size, pair, span, stride in axes]

    def _settings(self, x: jax.Array, weight: jax.Array) -> list[int]:
        before = [low for low, _ in self.padding]
        per_axis = x.shape[1:-1], self._output_space(x, weight), weight.shape[:-2], self.stride, self.dilation, before
        axes = [number for axis in zip(*per_axis, strict=True) for number in axis]
        return [self.lanes, len(self.stride), len(x), *weight.shape[-2:], *axes]
