"""What the sweeps over dtypes and units share. Every reference is NumPy's float64, from the rounded inputs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

each_dtype = pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float32], ids=lambda d: d.__name__)


def units(dtype):
    """Return the sizes to try. The ends for float16 are near the ends of its range."""
    return [1e-5, 1e-2, 1.0, 1e2, 1e4] if dtype == jnp.float16 else [1e-19, 1e-18, 1e-9, 1.0, 1e4, 1e14, 1e18, 1e19]


def rounded(tree, dtype):
    return jax.tree.map(lambda leaf: np.asarray(leaf, np.float64).astype(dtype), tree)


def exact(tree):
    return jax.tree.map(lambda leaf: np.asarray(leaf).astype(np.float64), tree)


def assert_rounded(got, want, dtype, *, size=None, steps=16, note=""):
    """Require `got` to be `want` up to one rounding to `dtype`, and `steps` roundings of float32 at `size`.

    By default `size` is each entry's own. A number beyond the dtype's range comes out as not finite.
    """
    assert got.dtype == dtype
    assert got.shape == np.shape(want)
    got, info, single = exact(got), jnp.finfo(dtype), np.finfo(np.float32)
    size = np.abs(want) if size is None else size
    # A CPU flushes float32's subnormal numbers to zero.
    least = max(float(info.smallest_subnormal), float(single.tiny))
    allowed = float(info.eps) * np.abs(want) + steps * float(single.eps) * size + least
    with np.errstate(invalid="ignore"):
        right = (np.abs(got - want) <= allowed) & np.isfinite(want)
        right |= (np.abs(want) > float(info.max)) & ~np.isfinite(got)
    wrong = ~right
    assert not wrong.any(), (
        f"{note}: {wrong.sum()} of {wrong.size}, as {got[wrong][:3]} for {np.array(want)[wrong][:3]}"
    )


def complex_step(f, x):
    """Return the gradient of a scalar function that is analytic in each entry, exact to float64's rounding."""
    gradient = np.zeros(x.shape)
    step = 1e-40 * (np.abs(x).max() or 1)
    for at in np.ndindex(x.shape):
        moved = x.astype(complex)
        moved[at] += 1j * step
        gradient[at] = f(moved).imag / step
    return gradient
