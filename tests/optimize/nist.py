"""The 27 nonlinear regression problems of NIST's Statistical Reference Datasets, which are in the public domain.

`nist.json` was converted from the copy in lmfit. Each problem has two starts, and certified params and standard errors.
"""

import json
import pathlib

import jax.numpy as jnp
import numpy as np

PROBLEMS = json.loads(pathlib.Path(__file__).with_suffix(".json").read_text())
NAMES = {"exp": jnp.exp, "cos": jnp.cos, "sin": jnp.sin, "arctan": jnp.arctan, "pi": np.pi}


def terms_of(name):
    problem = PROBLEMS[name]
    left, right = problem["formula"].split(" = ")
    x, y = np.array(problem["x"]), np.array(problem["y"])

    def misfit(params, batch):
        x, y = batch
        inputs = {"x": x} if x.ndim == 1 else {"x1": x[:, 0], "x2": x[:, 1]}
        return eval(right, NAMES | inputs | {f"b{index + 1}": value for index, value in enumerate(params)}) - y

    return [(misfit, (x, y if left == "y" else np.log(y)))]


def digits(found, certified):
    """Return the number of digits in which the worst entry agrees."""
    return -np.log10(np.max(abs(np.asarray(found) / certified - 1)) + 1e-16)
