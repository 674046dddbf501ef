"""Train a DeepONet: on the antiderivative operator, or with --data on your own arrays.

For functions on a regular grid, a data file is `np.savez("data.npz", u=u, s=s)`, with
  u (functions, *grid)      each input function, such as (1000, 16, 16)
  s (functions, *grid)      each output function, on the same grid or on another
A last axis of length 2 or 3 after the grid holds the components of a vector field.

For outputs at any points, it is `np.savez("data.npz", u=u, y=y, s=s)`, with
  u (functions, sensors)    each input function at the same sensors
  y (points, dim)           the query points; or (functions, points, dim), separate points for each function
  s (functions, points)     the output at those points; or (functions, points, outputs)

An HDF5 file (.h5 or .hdf5) with these names works too, if h5py is installed. This example reads it into memory.

A random fifth of the functions is held out.
"""

import argparse
import functools
import importlib
import os
import sys
import time
import zipfile

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from matplotlib.backend_bases import FigureCanvasBase

import luxpy as lux

WIDTH, BASIS = 64, 32  # of the dense networks
CHANNELS = 16  # of the U-Net, on its finest grid
HOW_TO_WRITE = "Write it with np.savez(path, u=u, s=s), and add y=y if s is not on a grid."


def read(path):
    """Return u, y, s and the shape of the grid of s (or None), or raise a ValueError that says what is wrong.

    If u and s share a 2-D or 3-D grid, u is (functions, *grid, components). Otherwise it is (functions, sensors).
    """
    is_hdf5 = os.path.splitext(path)[1].lower() in (".h5", ".hdf5")
    with open(path, "rb") as stream:
        if not (is_hdf5 or zipfile.is_zipfile(stream)):
            raise ValueError(f"it is not an .npz archive, or its end is missing. {HOW_TO_WRITE}")
    open_file = importlib.import_module("h5py").File if is_hdf5 else np.load
    try:
        with open_file(path) as file:
            names = list(file)
            arrays = {name: np.asarray(file[name]) for name in "uys" if name in names}
    except Exception as error:  # zipfile, zlib, h5py and NumPy each have errors of their own for damaged bytes
        reason = " ".join(str(error).split())
        raise ValueError(
            f"it is damaged or holds Python objects ({reason}). Save arrays of numbers, with rows of equal length."
        ) from None
    if missing := [name for name in "us" if name not in arrays]:
        raise ValueError(f"it lacks {missing} and has {names}. {HOW_TO_WRITE}")
    arrays = {name: numbers(name, array) for name, array in arrays.items()}
    u, s = arrays["u"], arrays["s"]
    if u.ndim < 2 or len(u) < 5:
        raise ValueError(
            f"u must be (functions, sensors) or (functions, *grid), with 5 functions or more, but is {u.shape}."
        )
    if s.ndim < 2 or len(s) != len(u):
        raise ValueError(f"s must be ({len(u)}, points) or ({len(u)}, *grid) to match u {u.shape}, but is {s.shape}.")
    if not s.any():
        raise ValueError("s is zero everywhere, so there is nothing to learn.")
    return at_points(u, arrays["y"], s) if "y" in arrays else on_grids(u, s)


def numbers(name, array):
    if array.dtype.kind not in "biuf" or array.size == 0:
        raise ValueError(f"{name} must hold real numbers, but is {array.dtype} of shape {array.shape}.")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} has NaN or infinity, first at {np.argwhere(~np.isfinite(array))[0].tolist()}.")
    return array.astype(np.float64)


def at_points(u, y, s):
    """Arrange the arrays of a file that has query points."""
    if y.ndim == 1:
        y = y[:, None]
    if s.ndim > 3:
        raise ValueError(f"s must be (functions, points, outputs), but is {s.shape}. If s is on a grid, leave y out.")
    if y.shape[:-1] not in (s.shape[1:2], s.shape[:2]):
        raise ValueError(
            f"y must be ({s.shape[1]}, dim) or ({len(s)}, {s.shape[1]}, dim) to match s {s.shape}, but is {y.shape}. "
            "If s is on a grid, leave y out."
        )
    return u.reshape(len(u), -1), y, s, None


def on_grids(u, s):
    """Arrange the arrays of a file that has no query points. The nodes of the grid of s become those points."""
    grid = grid_of(s)
    y = nodes(grid).reshape(-1, len(grid))
    can_convolve = grid_of(u) == grid and len(grid) in (2, 3)  # on a line, the MLPs do well
    u = u.reshape(len(u), *grid, -1) if can_convolve else u.reshape(len(u), -1)
    return u, y, s.reshape(len(s), len(y), -1), grid


def grid_of(functions):
    """Return the shape of an array's grid, without axes of length 1 and without an axis of components."""
    grid = tuple(size for size in functions.shape[1:] if size > 1) or (1,)
    return grid[:-1] if len(grid) > 1 and grid[-1] <= 3 else grid


def nodes(grid):
    """Return the coordinates, (*grid, axes), of a regular grid that runs from -1 to 1 on each axis."""
    return np.stack(np.meshgrid(*(np.linspace(-1, 1, size) for size in grid), indexing="ij"), axis=-1)


def check_plot(path):
    """Raise a ValueError if the figure could not be saved at the end of the training."""
    folder, suffix = os.path.dirname(path) or ".", os.path.splitext(path)[1]
    if not os.path.isdir(folder):
        raise ValueError(f"there is no folder {folder}. Create it, or pass another --plot.")
    if os.path.isdir(path) or not os.access(path if os.path.exists(path) else folder, os.W_OK):
        raise ValueError("it is a folder, or you may not write there. Pass another --plot.")
    if suffix and suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"Matplotlib cannot write {suffix} files. End the name with .png, .pdf or .svg.")


def dense_deeponet(sensors, dim, outputs):
    """Return the classic DeepONet, whose branch and trunk are both MLPs."""
    return lux.DeepONet(
        branch=lux.MLP((sensors, WIDTH, WIDTH, BASIS * (outputs or 1)), lux.gelu),
        trunk=lux.MLP((dim, WIDTH, WIDTH, BASIS), lux.tanh),
        outputs=outputs,
        use_bias=True,
    )


def grid_deeponet(grid, components, outputs):
    """Return a DeepONet for inputs and outputs on one grid.

    The branch is a U-Net that gives one coefficient for each node. The trunk is fixed: it is the hat function of each
    node, as in linear finite elements. Both are local, so the model needs fewer functions to learn from than MLPs do.
    """

    def with_coordinates(u):
        coordinates = jnp.broadcast_to(nodes(grid), (len(u), *grid, len(grid)))
        return jnp.concatenate([u, coordinates], axis=-1)

    def hat_functions(y):
        values = jnp.ones((len(y), 1))
        for axis, size in enumerate(grid):
            position = (y[:, axis, None] + 1) / 2 * (size - 1)  # in units of the spacing
            hats = jnp.maximum(0, 1 - jnp.abs(position - jnp.arange(size)))
            values = (values[:, :, None] * hats[:, None, :]).reshape(len(y), -1)
        return values

    branch = lux.Chain(
        with_coordinates,
        convolution(grid, components + len(grid), CHANNELS),
        coarse_correction(grid, CHANNELS),
        convolution(grid, CHANNELS, CHANNELS),
        lux.Dense(CHANNELS, outputs),
        functools.partial(jnp.moveaxis, source=-1, destination=1),  # DeepONet reads (batch, outputs, nodes)
        lux.Flatten(),
    )
    return lux.DeepONet(branch, hat_functions, outputs=outputs)


def convolution(grid, in_channels, out_channels, stride=1):
    return lux.Conv(in_channels, out_channels, (3,) * len(grid), lux.relu, stride=stride, padding="same")


def coarse_correction(grid, channels):
    """Return one level of a U-Net. It adds what is computed on coarser grids, so that distant nodes interact."""
    coarse, wide = tuple((size + 1) // 2 for size in grid), 2 * CHANNELS
    correction = lux.Chain(
        convolution(grid, channels, wide, stride=2),
        coarse_correction(coarse, wide) if max(coarse) > 4 else convolution(coarse, wide, wide),
        convolution(coarse, wide, wide),
        lux.ConvTranspose(wide, channels, (2,) * len(grid), lux.relu, stride=2),
        lambda x: x[:, *map(slice, grid)],  # an axis of odd length comes back one node too long
    )
    return lux.SkipConnection(correction, jnp.add)


def train(u, y, s, steps=None, seed=0):
    """Train a DeepONet. Return it as a function `operator(u, y)` in the data's own units, and the history."""
    s_mean, s_spread = scale_of(s, (0, 1))
    outputs = s.shape[2] if s.ndim == 3 else None
    if u.ndim > 2:
        model = grid_deeponet(u.shape[1:-1], u.shape[-1], outputs)
        u_mean, u_spread = scale_of(u, tuple(range(u.ndim - 1)))
        y_mean, y_spread = 0, 1
        default_steps, batch = 3000, {"functions": 16, "points": 1024}
    else:
        model = dense_deeponet(u.shape[1], y.shape[-1], outputs)
        u_mean = u.mean(0)
        _, u_spread = scale_of(u - u_mean, None)
        # Neighbouring sensors read similar values, so their effects add up in the first layer. Scale them down.
        u_spread = u_spread * np.sqrt(max(1, u.shape[1] / 10))
        y_mean, y_spread = scale_of(y, tuple(range(y.ndim - 1)))
        default_steps, batch = 20_000, {"functions": 64, "points": 128}
    steps = default_steps if steps is None else steps

    def inputs(u, y):
        return (u - u_mean) / u_spread, (y - y_mean) / y_spread

    move = lux.gpu_device() if jax.default_backend() == "gpu" else lux.cpu_device()
    print(f"device: {move.device.platform} ({move.device.device_kind})")
    rate = optax.warmup_cosine_decay_schedule(0, 3e-3, steps // 20, steps + 1)
    run = lux.TrainState.create(model, *move(lux.setup(seed, model)), optax.adam(rate))
    batches = lux.OperatorBatches(*inputs(u, y), (s - s_mean) / s_spread, **batch)

    began = time.perf_counter()
    run, history = lux.fit(run, lux.MSELoss(), batches, steps=steps, seed=seed)
    print(f"trained on {len(u)} functions for {steps} steps in {time.perf_counter() - began:.1f} s")

    def operator(u, y):
        scaled = lux.predict(model, inputs(u, y), run.params, run.state, batch_size=256)
        return np.asarray(scaled) * s_spread + s_mean

    return operator, history


def scale_of(array, axis):
    """Return the mean and the spread that bring data in any units to about 0 ± 1."""
    mean = array.mean(axis)
    spread = array.std(axis)
    return mean, np.where(spread > 0, spread, 1)


def relative_errors(prediction, truth):
    """Return the relative L2 error of each function and output.

    If a true function is zero everywhere, its error is divided by the mean norm of all functions instead.
    """
    sizes = np.linalg.norm(truth, axis=1)
    usual = np.where(sizes.any(axis=0), sizes.mean(axis=0), 1)
    return np.linalg.norm(prediction - truth, axis=1) / np.where(sizes > 0, sizes, usual)


def draw(y, s, prediction, errors, grid, history, path):
    """Draw the best, the median and the worst function, and the loss."""
    figure = plt.figure(figsize=(16, 3.6), layout="constrained")
    *panels, last = figure.subfigures(1, 4, width_ratios=(3, 3, 3, 2))
    ranked = np.argsort(errors)
    for panel, name, index in zip(panels, ("best", "median", "worst"), ranked[[0, len(ranked) // 2, -1]], strict=True):
        if grid is not None and len(grid) == 2:
            draw_fields(panel, s[index].reshape(grid), prediction[index].reshape(grid))
        else:
            draw_points(panel.subplots(), y[index] if y.ndim == 3 else y, s[index], prediction[index])
        panel.suptitle(f"{name} unseen function: error {errors[index]:.1e}")
    history.plot(axes=[last.subplots()])
    figure.savefig(path, dpi=130)


def draw_fields(panel, s, prediction):
    axes = panel.subplots(1, 2)
    colours = plt.Normalize(min(s.min(), prediction.min()), max(s.max(), prediction.max()))
    for ax, name, field in zip(axes, ("true", "DeepONet"), (s, prediction), strict=True):
        image = ax.imshow(field, norm=colours, origin="lower", aspect="auto")
        ax.set(title=name, xticks=[], yticks=[])
    panel.colorbar(image, ax=axes, label="s", location="bottom")


def draw_points(ax, y, s, prediction):
    if y.shape[1] == 1:
        order = np.argsort(y[:, 0])
        ax.plot(y[order], s[order], color="silver", linewidth=4, label="true")
        ax.plot(y[order], prediction[order], "--", label="DeepONet")
        ax.set(xlabel="y", ylabel="s")
        ax.legend()
    else:
        ax.plot(s, prediction, ".", markersize=2)
        ax.set(xlabel="true s", ylabel="predicted s")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", metavar="FILE", help="an .npz or HDF5 file of u and s, with or without y")
    parser.add_argument("--steps", type=int, help="by default 20000, or 3000 for the U-Net of a 2-D or 3-D grid")
    parser.add_argument("--quick", action="store_const", const=2000, dest="steps", help="train for 2000 steps")
    parser.add_argument("--seed", type=int, default=0, help="for the held-out functions, the weights and the batches")
    parser.add_argument("--plot", default="deeponet.png", metavar="FILE", help="where to save the figure")
    args = parser.parse_args()

    try:
        check_plot(args.plot)
    except ValueError as error:
        sys.exit(f"Cannot save {args.plot}: {error}")
    try:
        u, y, s, grid = (*lux.datasets.antiderivative(5000), None) if args.data is None else read(args.data)
    except (ImportError, OSError, ValueError) as error:
        sys.exit(f"Cannot use {args.data}: {error}")
    if grid is not None:
        branch = "a U-Net" if u.ndim > 2 else "an MLP"
        print(f"the file has no y, so s is read on a regular grid of shape {grid}; the branch is {branch}")

    unseen, seen = np.split(np.random.default_rng(args.seed).permutation(len(u)), [len(u) // 5])
    y_seen, y_unseen = (y[seen], y[unseen]) if y.ndim == 3 else (y, y)
    operator, history = train(u[seen], y_seen, s[seen], args.steps, args.seed)

    # The outputs may have different units, so each output gets its own error. A large constant offset makes a
    # relative error look small, so the error is also measured after subtracting the mean.
    truth, prediction = np.atleast_3d(s[unseen], operator(u[unseen], y_unseen))
    s_mean = s[seen].mean(axis=(0, 1))
    errors, centred = relative_errors(prediction, truth), relative_errors(prediction - s_mean, truth - s_mean)
    if args.data:
        for k in range(truth.shape[2]):
            print(f"output {k}: error {errors[:, k].mean():.2e}, or {centred[:, k].mean():.2e} without its mean")
    worst = errors.mean(axis=0).argmax()
    draw(y_unseen, truth[..., worst], prediction[..., worst], errors[:, worst], grid, history, args.plot)
    if truth.shape[2] > 1:
        print(f"saved {args.plot}, which shows the worst output, {worst}")
    else:
        print(f"saved {args.plot}")
    print(f"relative L2 error: {errors[:, worst].mean():.2e}")


if __name__ == "__main__":
    main()
