"""The native LSTM and GRU, over whole sequences."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax

from luxpy.kernels.native import library
from luxpy.kernels.native.operations import Arrays, Moving, Shapes

WEIGHTS = "weight_ih", "weight_hh", "bias_ih", "bias_hh"


@dataclasses.dataclass(frozen=True)
class CellKernel:
    """Its inputs are x, the carry, the `WEIGHTS` and perhaps a mask. It gives perhaps every h, and the last carry.

    Attributes:
        formula: It is called as `formula(x, mask, carry, weights, reverse=..., return_sequence=...)`, and gives every
            h or None, and the last carry.
        carries: 2 for an LSTM, and 1 for a GRU.
    """

    formula: Callable[..., Any]
    carries: int
    reverse: bool
    return_sequence: bool
    lanes: int

    @staticmethod
    def is_faster(batch: int, hidden: int) -> bool:
        """A tiny cell leaves most of each vector empty, where the formula would fill it with a large batch."""
        return hidden >= 6 or batch < 32

    def plain(self, *inputs: jax.Array) -> Arrays:
        x, carry, others = inputs[0], inputs[1 : 1 + self.carries], inputs[1 + self.carries :]
        weights, mask = dict(zip(WEIGHTS, others, strict=False)), others[4] if len(others) > 4 else None
        y, carry = self.formula(x, mask, carry, weights, reverse=self.reverse, return_sequence=self.return_sequence)
        return [y, *carry] if self.return_sequence else list(carry)

    def output_shapes(self, inputs: Sequence[Any]) -> Shapes:
        (batch, steps, _), (_, hidden) = inputs[0].shape, inputs[1].shape
        carry: Shapes = [(batch, hidden)] * self.carries
        return [(batch, steps, hidden), *carry] if self.return_sequence else carry

    def kept_shapes(self, inputs: Sequence[Any]) -> Shapes:
        return [(library.cell_kept_size(self._settings(inputs)),)]

    def forward(self, inputs: Arrays, *, keeps: bool) -> Arrays:
        shapes = self.output_shapes(inputs) + (self.kept_shapes(inputs) if keeps else [])
        return library.call("luxpy_cell", [*self._settings(inputs), False, keeps, False], inputs, shapes)

    def backward(self, inputs: Arrays, kept: Arrays, cotangents: Arrays, moving: Moving) -> Arrays:
        wants_x = 0 in moving  # the other gradients are always computed
        places = range(0 if wants_x else 1, 1 + self.carries + len(WEIGHTS))
        settings, shapes = [*self._settings(inputs), True, False, wants_x], [inputs[at].shape for at in places]
        gradients = library.call("luxpy_cell", settings, [*inputs, *kept, *cotangents], shapes)
        return [gradient for at, gradient in zip(places, gradients, strict=True) if at in moving]

    def _settings(self, inputs: Sequence[Any]) -> list[int]:
        has_mask = len(inputs) > 1 + self.carries + len(WEIGHTS)
        flags = self.carries == 2, self.reverse, has_mask, self.return_sequence
        return [self.lanes, *flags, *inputs[0].shape, inputs[1].shape[1]]
