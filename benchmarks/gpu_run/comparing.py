"""Running the same thing on the GPU and on the CPU, and comparing the results."""

import jax
import numpy as np

from gpu_run.part import demand

# Rounding in float32 gives about 1e-6. One product in TF32 gives about 3e-4, so it would fail.
TOLERANCE = 1e-4


def gpu():
    """Return the GPU or, in a rehearsal, the second CPU device."""
    return jax.devices()[0 if jax.default_backend() == "gpu" else 1]


def cpu():
    return jax.devices("cpu")[0]


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def floats(tree):
    """Return the floating leaves of a tree as one float64 vector."""
    leaves = [leaf for leaf in jax.tree.leaves(tree) if jax.dtypes.issubdtype(leaf.dtype, np.floating)]
    return np.concatenate([np.zeros(0), *(np.asarray(leaf).astype(np.float64).ravel() for leaf in leaves)])


def relative_error(got, want):
    """Return |got - want| / |want| over all the floating leaves together. It is NaN if any entry is."""
    got, want = floats(got), floats(want)
    return np.linalg.norm(got - want) / (np.linalg.norm(want) or 1)


def demand_on(device, tree):
    found = {found for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array) for found in leaf.devices()}
    demand(found == {device}, f"the results are on {found}, not on {device}")


def compare_on_both(cells, compute, arguments, tolerance=TOLERANCE):
    """Run `compute` with its arguments on each device, add each result's error to `cells`, and demand a small one."""
    got, want = (compute(*jax.device_put(arguments, device)) for device in (gpu(), cpu()))
    errors = [relative_error(*pair) for pair in zip(got, want, strict=True)]
    cells += [f"{error:.1e}" for error in errors]
    demand_on(gpu(), got)
    demand_on(cpu(), want)
    demand(all(error <= tolerance for error in errors), f"an error is above {tolerance:g}")
