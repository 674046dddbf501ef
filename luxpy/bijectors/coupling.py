"""Coupling layers.

A mask divides the features into *kept* and *changed* features. The kept features pass through unchanged. A network, the
*conditioner*, computes from them the coefficients of an elementwise map for the changed features. The Jacobian is
therefore triangular, and the inverse needs only one call of the conditioner.
"""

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
    """The base class of couplings. It splits the features and calls the conditioner. A subclass defines `_map`."""

    mask: Sequence[bool] | Any  # or an array
    conditioner: Child = checked(as_layer)

    def __post_init__(self) -> None:
        super().__post_init__()
        is_sequence = isinstance(self.mask, tuple | list | np.ndarray | jax.Array) and is_concrete(self.mask)
        entries: Any = as_host_array(self.mask).tolist() if is_sequence else None
        is_boolean = isinstance(entries, list) and all(entry in (0, 1) for entry in entries)
        if not is_boolean or len(set(entries)) != 2:
            raise ArgumentError(
                "expects a constant `mask` with at least one True and one False, but got "
                f"{entries or describe(self.mask)}. Pass True for each feature to keep and False for each feature to "
                "change, as in [True, False]."
            )
        self.mask = tuple(map(bool, entries))

    def with_logabsdet_jacobian(self, x: Any, params: Tree, state: Tree) -> Result:
        return self._couple(x, params, state, inverse=False)

    def inverse_with_logabsdet_jacobian(self, y: Any, params: Tree, state: Tree) -> Result:
        return self._couple(y, params, state, inverse=True)

    def _map(self, x: jax.Array, output: Any, *, inverse: bool) -> Pair:
        """Map the changed features `x`, given the conditioner's output. Return the values and `log |dy/dx|`."""
        raise NotImplementedError

    @property
    def _kept(self) -> np.ndarray:
        return np.flatnonzero(self.mask)

    @property
    def _changed(self) -> np.ndarray:
        return np.flatnonzero(np.logical_not(self.mask))

    def _couple(self, x: jax.Array, params: Tree, state: Tree, *, inverse: bool) -> Result:
        x = with_features(x, len(self.mask), "features, one per entry of its mask,")
        output, conditioner_state = self._condition(x, params["conditioner"], state["conditioner"])
        changed, log_slopes = self._map(x[..., self._changed], output, inverse=inverse)
        kept_then_changed = jnp.concatenate([x[..., self._kept], changed], axis=-1)
        original_order = np.argsort([*self._kept, *self._changed])
        y = kept_then_changed[..., original_order]
        return (y, log_slopes.sum(-1)), {"conditioner": conditioner_state}

    def _condition(self, x: jax.Array, params: Tree, state: Tree) -> tuple[Any, Tree]:
        """Call the conditioner on the kept features. If that fails, call it on `x` with zeros for the changed features.

        If both calls fail, the first error is raised, with a note that explains the two attempts.
        """
        try:
            return self.conditioner(x[..., self._kept], params, state)
        except (TypeError, ValueError) as error:
            first_error = error
        try:
            return self.conditioner(jnp.where(np.array(self.mask), x, 0), params, state)
        except (TypeError, ValueError) as second_error:
            note = (
                f"{type(self).__name__} calls its conditioner on the {len(self._kept)} features where the mask is "
                f"True. If that fails, it passes all {len(self.mask)} features, with zeros where the mask is False."
            )
            if str(second_error) != str(first_error):
                note += f" With all {len(self.mask)} features, the error was: {second_error}"
        if isinstance(first_error, LuxError):
            first_error.args = (f"{first_error}\n{note}",)
        else:
            first_error.add_note(note)
        raise first_error

    def _by_feature(self, x: jax.Array, output: Any, counts: Sequence[int], what: str) -> jax.Array:
        """Reshape the conditioner's output to `(..., changed, count)`, with the first of `counts` that fits its shape.

        `x` holds the changed features, and `what` describes the coefficients of one feature for the error message.
        """
        output = as_real(output)
        batch = x.shape[:-1]
        # The output covers either the changed features only, or all features.
        forms = (x.shape[-1], slice(None)), (len(self.mask), self._changed)
        for count in counts:
            for features, changed_rows in forms:
                if output.shape in ((*batch, features * count), (*batch, features, count)):
                    return output.reshape(*batch, features, count)[..., changed_rows, :]
        raise ShapeError(
            f"expects its conditioner to return {what} for each of the {x.shape[-1]} features where the mask is False, "
            f"or for all {len(self.mask)} features, but got shape {output.shape} from a batch of shape {batch}. "
            f"Give the conditioner {counts[0] * x.shape[-1]} outputs."
        )


class AffineCoupling(_Coupling):
    """The coupling layer of RealNVP (Dinh et al., 2017), which maps some features to `x * exp(log_scale) + shift`.

    The other features are kept as they are, and the conditioner computes `shift` and `log_scale` from them. If the
    conditioner returns zeros, the layer is the identity. Below, `kept` and `changed` are the numbers of features of
    each kind.

    - Input: an array `(..., len(mask))`.
    - Output: an array of the same shape.
    - Params: `conditioner`, with the conditioner's params.
    - State: `conditioner`, with the conditioner's state.

    The conditioner may also work on all features, as in the paper. If it raises an error for an input `(..., kept)`,
    it is called on `x * mask`. If it returns outputs for all features, those for the kept features are ignored.

    Args:
        mask: One boolean per feature: True to keep the feature, and False to change it. Both values must occur.
        conditioner: A layer or a function from `(..., kept)` to `(..., 2 * changed)`, with all shifts first and all
            log scales after them. It may instead return the pair `(shift, log_scale)`, or an array
            `(..., changed, 2)`.

    Examples:
        >>> def conditioner(kept):
        ...     return 10 * kept, jnp.zeros_like(kept)  # the shift and the log scale
        >>> b = lux.bijectors.AffineCoupling([True, False], conditioner)
        >>> params, state = lux.setup(0, b)
        >>> (y, logdet), state = b.with_logabsdet_jacobian(jnp.array([[1.0, 2.0]]), params, state)
        >>> y.tolist(), logdet.tolist()
        ([[1.0, 12.0]], [0.0])
    """

    def _shift_and_log_scale(self, x: jax.Array, output: Any) -> Pair:
        """Extract the two coefficients of each changed feature from any accepted form of the conditioner's output."""
        if isinstance(output, tuple | list) and len(output) == 2:
            what = "a pair of arrays, each with one number"
            shift = self._by_feature(x, output[0], [1], what)[..., 0]
            log_scale = self._by_feature(x, output[1], [1], what)[..., 0]
            return shift, log_scale

        output = as_real(output)
        is_flat = output.ndim > 0 and output.shape[:-1] == x.shape[:-1]
        if is_flat and output.shape[-1] % 2 == 0:
            # Interleave the two halves, so that each feature's shift is next to its log scale.
            halves = jnp.split(output, 2, axis=-1)
            output = jnp.stack(halves, axis=-1).reshape(output.shape)
        shift, log_scale = jnp.unstack(self._by_feature(x, output, [2], "a shift and a log scale"), axis=-1)
        return shift, log_scale

    def _map(self, x: jax.Array, output: Any, *, inverse: bool) -> Pair:
        shift, log_scale = self._shift_and_log_scale(x, output)
        if inverse:
            return (x - shift) * jnp.exp(-log_scale), -log_scale
        return x * jnp.exp(log_scale) + shift, log_scale


class SplineCoupling(_Coupling):
    """The coupling layer of neural spline flows (Durkan et al., 2019), which maps some features through splines.

    Each changed feature has its own monotone rational-quadratic spline. The other features are kept as they are, and
    the conditioner computes the splines from them. If the conditioner returns zeros, the layer is the identity. Below,
    `kept` and `changed` are the numbers of features of each kind.

    - Input: an array `(..., len(mask))`.
    - Output: an array of the same shape.
    - Params: `conditioner`, with the conditioner's params.
    - State: `conditioner`, with the conditioner's state.

    A spline is the identity outside `(-bound, bound)`, so standardize the data. The width and the height of each bin
    are at least `min(0.001, 0.5 / bins)` of that interval, and the slope at each knot is at least 0.001.

    The conditioner may also work on all features. If it raises an error for an input `(..., kept)`, it is called on
    `x * mask`. If it returns outputs for all features, those for the kept features are ignored.

    Args:
        mask: One boolean per feature: True to keep the feature, and False to change it. Both values must occur.
        conditioner: A layer or a function from `(..., kept)` to `(..., changed * (3 * bins - 1))` or
            `(..., changed, 3 * bins - 1)`. For each changed feature in turn, it returns unconstrained logits for `bins`
            widths, `bins` heights and the slopes at the `bins - 1` inner knots. With `3 * bins + 1` logits per feature,
            it also sets the slopes at the two ends, which are otherwise 1.
        bins: The number of pieces of each spline, at least 2.
        bound: The splines map the interval `(-bound, bound)` onto itself.

    Examples:
        >>> bins = 4
        >>> b = lux.bijectors.SplineCoupling([True, False], lux.Dense(1, 3 * bins - 1), bins)
        >>> params, state = lux.setup(0, b)
        >>> y, state = lux.apply(b, jnp.array([0.5, 7.0]), params, state)
        >>> y.tolist()  # the first feature is kept, and the second lies outside the bound
        [0.5, 7.0]
    """

    bins: int = checked(check_size, least=2)
    _: KW_ONLY
    bound: float = checked(check_number, default=3.0, interval="(0, inf)")

    def _map(self, x: jax.Array, output: Any, *, inverse: bool) -> Pair:
        count = 3 * self.bins - 1
        logits = self._by_feature(x, output, [count, count + 2], f"3 * bins - 1 = {count} logits")
        return rational_quadratic(x, logits, self.bins, self.bound, inverse=inverse)
