"""A convolution given by its lowest Fourier modes.

The transforms are real matrix products that give only the modes kept. Unlike an FFT they work in every floating dtype,
and they never hand a spectrum that is not Hermitian to an inverse real FFT, whose answer to one depends on the device.
Their period need not be a whole number of grid points, so zeros beyond the grid cost nothing and are never rounded.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def spectral_conv(x: jax.Array, weight: jax.Array, *, padding: float = 0.0) -> jax.Array:
    """Multiply the low modes of `x (batch, *space, in)` by `weight (2, *frequencies, in, out)`, and drop the others.

    The period of each axis is `1 + padding` times its length, and `x` is zero in the rest of the period.
    """
    periods = [size * (1 + padding) for size in x.shape[1:-1]]
    if x.ndim == 3:
        return _on_any_grid(x, weight, periods)
    # A grid with one point for each kept frequency holds those modes exactly. Moving to it along the first axis is a
    # plain product that needs no transposed copy of x, and it leaves a much smaller array for the other steps.
    size, count = x.shape[1], weight.shape[1]
    refine = (_waves(size, periods[0], count, False) @ _waves(count, count, count, False).conj().T).real / count
    coarse = _along_first(x.astype(jnp.result_type(x, weight)), refine.T * count / periods[0])
    return _along_first(_on_any_grid(coarse, weight, [count, *periods[1:]]), refine)


def _along_first(x: jax.Array, matrix: np.ndarray) -> jax.Array:
    """Apply `matrix (size out, size in)` along the first spatial axis."""
    batch, size, *rest = x.shape
    for_each_sample = jnp.broadcast_to(matrix.astype(x.dtype), (batch, *matrix.shape))
    return (for_each_sample @ x.reshape(batch, size, math.prod(rest))).reshape(batch, len(matrix), *rest)


def _on_any_grid(x: jax.Array, weight: jax.Array, periods: list[float]) -> jax.Array:
    dtype, rank = jnp.result_type(x, weight), x.ndim - 2
    waves = [_waves(x.shape[1 + axis], periods[axis], weight.shape[1 + axis], axis == rank - 1) for axis in range(rank)]

    z = x[None]  # axis 0 holds the real part and, once there is one, the imaginary part
    for axis in reversed(range(rank)):
        forward = waves[axis].conj() / periods[axis]
        z = _along(z, _as_real(forward.real, forward.imag, np)[: len(z)].astype(dtype), axis)
    z = jnp.einsum("pqb...i,p...io->qb...o", _as_real(z[0], z[1], jnp), weight)
    for axis in range(rank):
        back = waves[axis].T.copy()
        if axis == rank - 1:
            back[1:] *= 2  # each positive frequency stands for its negative too
        z = _along(z, _as_real(back.real, back.imag, np)[:, : 1 if axis == rank - 1 else 2].astype(dtype), axis)
    return z[0]


def _waves(size: int, period: float, count: int, one_sided: bool) -> np.ndarray:
    """Return `count` Fourier modes on a grid, as columns: from frequency 0 upwards, or centred on it."""
    frequencies = np.arange(count) - (0 if one_sided else count // 2)
    return np.exp(2j * np.pi * np.outer(np.arange(size), frequencies) / period)


def _as_real(real: Any, imag: Any, xp: Any) -> Any:
    """Write multiplication by a complex array as two leading axes, from the parts going in to those coming out."""
    return xp.stack([xp.stack([real, imag]), xp.stack([-imag, real])])


def _along(z: jax.Array, matrix: np.ndarray, axis: int) -> jax.Array:
    """Apply `matrix (parts in, parts out, size in, size out)` along one spatial axis of `z`."""
    others = "xyz"[:axis]
    return jnp.einsum(f"pb{others}n...,pqnk->qb{others}k...", z, matrix)
