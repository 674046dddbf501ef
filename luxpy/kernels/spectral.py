"""The spectral convolution of a Fourier neural operator, which multiplies the lowest Fourier modes by weights.

The Fourier transforms are real matrix products that compute only the retained modes. Compared with an FFT:

- They work in every floating dtype.
- They need no inverse real FFT, whose result for a spectrum that is not Hermitian depends on the device.
- The period need not be a whole number of grid points. So zero padding costs nothing, and its length is not rounded.

A complex array is stored as a real array whose first axis, the parts, holds the real and the imaginary part.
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
    # A coarse grid with one point per retained frequency represents those modes exactly. Resampling the first spatial
    # axis to that grid is a matrix product that needs no transposed copy of x, and it leaves a much smaller array for
    # the other transforms.
    size, count = x.shape[1], weight.shape[1]
    fine_waves = _waves(size, periods[0], count, one_sided=False)
    coarse_waves = _waves(count, count, count, one_sided=False)
    to_fine = (fine_waves @ coarse_waves.conj().T).real / count
    to_coarse = to_fine.T * count / periods[0]
    coarse_x = _along_first(x.astype(jnp.result_type(x, weight)), to_coarse)
    coarse_y = _on_any_grid(coarse_x, weight, [count, *periods[1:]])
    return _along_first(coarse_y, to_fine)


def _along_first(x: jax.Array, matrix: np.ndarray) -> jax.Array:
    """Apply `matrix (size out, size in)` along the first spatial axis."""
    batch, size, *rest = x.shape
    for_each_sample = jnp.broadcast_to(matrix.astype(x.dtype), (batch, *matrix.shape))
    return (for_each_sample @ x.reshape(batch, size, math.prod(rest))).reshape(batch, len(matrix), *rest)


def _on_any_grid(x: jax.Array, weight: jax.Array, periods: list[float]) -> jax.Array:
    """Transform `x` to its lowest modes, multiply them by `weight`, and transform the result back to the grid."""
    dtype = jnp.result_type(x, weight)
    rank = x.ndim - 2
    last = rank - 1  # the spectrum of a real array is Hermitian, so this axis needs no negative frequencies
    waves = [_waves(x.shape[1 + axis], periods[axis], weight.shape[1 + axis], axis == last) for axis in range(rank)]

    z = x[None]  # until the first transform, z has only a real part
    for axis in reversed(range(rank)):
        forward = waves[axis].conj() / periods[axis]
        matrix = _as_real(forward.real, forward.imag, np)[: len(z)]
        z = _along(z, matrix.astype(dtype), axis)

    z = jnp.einsum("pqb...i,p...io->qb...o", _as_real(z[0], z[1], jnp), weight)

    for axis in range(rank):
        inverse = waves[axis].T.copy()
        parts_out = 2
        if axis == last:
            inverse[1:] *= 2  # each positive frequency also stands for the negative one
            parts_out = 1  # the result is real
        matrix = _as_real(inverse.real, inverse.imag, np)[:, :parts_out]
        z = _along(z, matrix.astype(dtype), axis)
    return z[0]


def _waves(size: int, period: float, count: int, one_sided: bool) -> np.ndarray:
    """Return the matrix `(size, count)` whose columns are Fourier modes, evaluated on the grid.

    The frequencies start at 0 if `one_sided` is true, and are centred on 0 otherwise.
    """
    frequencies = np.arange(count) - (0 if one_sided else count // 2)
    return np.exp(2j * np.pi * np.outer(np.arange(size), frequencies) / period)


def _as_real(real: Any, imag: Any, xp: Any) -> Any:
    """Write the multiplication by a complex array as a real array `(parts in, parts out, ...)`.

    `xp` is the module to compute with: NumPy or `jax.numpy`.
    """
    return xp.stack([xp.stack([real, imag]), xp.stack([-imag, real])])


def _along(z: jax.Array, matrix: np.ndarray, axis: int) -> jax.Array:
    """Apply `matrix (parts in, parts out, size in, size out)` along one spatial axis of `z`."""
    others = "xyz"[:axis]
    return jnp.einsum(f"pb{others}n...,pqnk->qb{others}k...", z, matrix)
