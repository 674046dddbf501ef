"""Coupling layers: some features pass unchanged, and a network of them sets the map of the others."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.backend.leaves import is_concrete
from luxpy.bijectors.base import Bijector, Pair, Result, as_real
from luxpy.bijectors.spline import rational_quadratic
from luxpy.core.checks.inputs import with_features
from luxpy.core.checks.settings import check_number, check_size
from luxpy.core.errors import ArgumentError, LuxError, ShapeError
from luxpy.core.inputs import as_host_array
from luxpy.core.trees import Tree, describe
from luxpy.core.value import checked
from luxpy.layers.basic import Child, as_layer


class _Coupling(Bijector):
    """What couplings share: the mask, and the call of the conditioner."""

    mask: Sequence[bool] | Any  # or an array
    conditioner: Child = checked(as_layer)

    def __post_init__(self) -> None:
        super().__post_init__()
        is_sequence = isinstance(self.mask, tuple | list | np.ndarray | jax.Array) and is_concrete(self.mask)
        entries = as_host_array(self.mask).tolist() if is_sequence else None
        if not (isinstance(entries, list) and all(entry in (0, 1) for entry in entries) and len(set(entries)) == 2):
            raise ArgumentError(
                "expects a constant `mask` with True for each feature that it keeps and False for each that it "
                f"changes, some of both, but got {entries or describe(self.mask)}. Write, say, [True, False]."
            )
        self.mask = tuple(map(bool, entries))

    def with_logabsdet_jacobian(self, x: Any, params: Tree, state: Tree) -> Result:
        return self._couple(x, params, state, inverse=False)

    def inverse_with_logabsdet_jacobian(self, y: Any, params: Tree, state: Tree) -> Result:
        return self._couple(y, params, state, inverse=True)

    def _map(self, x: jax.Array, output: Any, *, inverse: bool) -> Pair:
        """Return the new values of the changed features `x`, and their log slopes, given the conditioner's output."""
        raise NotImplementedError

    @property
    def _kept(self) -> np.ndarray:
        return np.flatnonzero(self.mask)

    @property
    def _changed(self) -> np.ndarray:
        return np.flatnonzero(np.logical_not(self.mask))

    def _couple(self, x: jax.Array, params: Tree, state: Tree, *, inverse: bool) -> Result:
        x = with_features(x, len(self.mask), "features, as its mask has,")
        output, inner = self._condition(x, params["conditioner"], state["conditioner"])
        changed, log_slopes = self._map(x[..., self._changed], output, inverse=inverse)
        y = jnp.concatenate([x[..., self._kept], changed], axis=-1)[..., np.argsort([*self._kept, *self._changed])]
        return (y, log_slopes.sum(-1)), {"conditioner": inner}

    def _condition(self, x: jax.Array, params: Tree, state: Tree) -> tuple[Any, Tree]:
        """Call the conditioner on the kept features or, if it cannot take that width, on all with the others zeroed."""
        try:
            return self.conditioner(x[..., self._kept], params, state)
        except (TypeError, ValueError) as error:
            first = error
        try:
            return self.conditioner(jnp.where(np.array(self.mask), x, 0), params, state)
        except (TypeError, ValueError) as second:
            note = (
                f"{type(self).__name__} gives its conditioner the {len(self._kept)} features where the mask is True, "
                f"or else all {len(self.mask)} with the others zeroed."
            )
            if str(second) != str(first):
                note += f" With all {len(self.mask)}: {second}"
        if isinstance(first, LuxError):
            first.args = (f"{first}\n{note}",)
        else:
            first.add_note(note)
        raise first

    def _by_feature(self, x: jax.Array, output: Any, counts: Sequence[int], what: str) -> jax.Array:
        """Read the conditioner's output as `(..., changed features, count)`, for the first of `counts` that fits."""
        output, batch = as_real(output), x.shape[:-1]
        for count in counts:
            for features, rows in ((x.shape[-1], slice(None)), (len(self.mask), self._changed)):
                if output.shape in ((*batch, features * count), (*batch, features, count)):
                    return output.reshape(*batch, features, count)[..., rows, :]
        raise ShapeError(
            f"expects its conditioner to give {what} for each of the {x.shape[-1]} features where the mask is False, "
            f"or for all {len(self.mask)}, but got shape {output.shape} from a batch of shape {batch}. "
            f"Give the conditioner {counts[0] * x.shape[-1]} outputs."
        )


class AffineCoupling(_Coupling):
    """The coupling layer of RealNVP (Dinh et al., 2017), from `(..., len(mask))` to the same shape.

    The features where `mask` is True are kept. The others become `x * exp(log_scale) + shift`, with `shift` and
    `log_scale` from the conditioner, so a conditioner that gives zeros makes the identity.

    Args:
        mask: One boolean a feature: True for the `kept` ones, False for the `changed` ones.
        conditioner: A layer or a function. It gets `(..., kept)`, and gives `(..., 2 * changed)`: all the shifts and
            then all the log scales. It may give the pair `(shift, log_scale)` instead, or `(..., changed, 2)`.

    A conditioner may also be as wide as the input, at either end, as in the paper. One that cannot take `(..., kept)`
    gets `x * mask`, and of outputs for all the features those for the kept ones are unused.

    Params and state: `conditioner`.

    Examples:
        >>> b = lux.bijectors.AffineCoupling([True, False, False], lux.MLP((1, 16, 4)))
        >>> (y, logdet), state = b.with_logabsdet_jacobian(jnp.ones((5, 3)), *lux.setup(0, b))
        >>> y.shape, logdet.shape
        ((5, 3), (5,))
    """

    def _map(self, x: jax.Array, output: Any, *, inverse: bool) -> Pair:
        if isinstance(output, tuple | list) and len(output) == 2:
            shift, log_scale = (
                self._by_feature(x, part, [1], "a pair, each with one number")[..., 0] for part in output
            )
        else:
            if (output := as_real(output)).shape[:-1] == x.shape[:-1] and output.ndim and output.shape[-1] % 2 == 0:
                halves = jnp.split(output, 2, axis=-1)
                output = jnp.stack(halves, axis=-1).reshape(output.shape)  # each feature's two side by side
            shift, log_scale = jnp.unstack(self._by_feature(x, output, [2], "a shift and a log scale"), axis=-1)
        if inverse:
            return (x - shift) * jnp.exp(-log_scale), -log_scale
        return x * jnp.exp(log_scale) + shift, log_scale


class SplineCoupling(_Coupling):
    """The coupling layer of neural spline flows (Durkan et al., 2019), from `(..., len(mask))` to the same shape.

    The features where `mask` is True are kept. Each of the others goes through its own monotone rational-quadratic
    spline within `(-bound, bound)`, and is unchanged outside, so standardize the data. A conditioner that gives zeros
    makes the identity. No bin is narrower or lower than 0.1% of the range, and no knot's slope is below 0.001.

    Args:
        mask: One boolean a feature: True for the `kept` ones, False for the `changed` ones.
        conditioner: A layer or a function. It gets `(..., kept)`, and gives `(..., changed * (3 * bins - 1))` or
            `(..., changed, 3 * bins - 1)`: for each changed feature in turn, the unconstrained logits of `bins` widths,
            `bins` heights and the slopes at the `bins - 1` inner knots. With `3 * bins + 1` a feature, it sets the
            slopes at the two ends too, which are otherwise 1.
        bins: The number of pieces, 2 or more.
        bound: Half the width of the splines' range.

    A conditioner may also be as wide as the input, at either end. One that cannot take `(..., kept)` gets `x * mask`,
    and of outputs for all the features those for the kept ones are unused.

    Params and state: `conditioner`.

    Examples:
        >>> b = lux.bijectors.SplineCoupling([True, False], lux.MLP((1, 16, 3 * 8 - 1)), bins=8)
        >>> y, state = b(jnp.array([0.5, 7.0]), *lux.setup(0, b))
        >>> y.tolist()
        [0.5, 7.0]
    """

    bins: int = checked(check_size, least=2)
    _: KW_ONLY
    bound: float = checked(check_number, default=3.0, interval="(0, inf)")

    def _map(self, x: jax.Array, output: Any, *, inverse: bool) -> Pair:
        count = 3 * self.bins - 1
        logits = self._by_feature(x, output, [count, count + 2], f"3 * bins - 1 = {count} logits")
        return rational_quadratic(x, logits, self.bins, self.bound, inverse=inverse)
