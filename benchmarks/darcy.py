"""Train a Fourier neural operator on NeuralOperator's small Darcy flow set, and measure its mean relative L2 error.

The file is an .npz with the permeability and the pressure of three sets: `train_a` and `train_u`, `test_a` and
`test_u` on the same grid, and `fine_a` and `fine_u` on a finer one. Each array is `(count, x, y)`. docs/accuracy.md
says where the data comes from, and has the results.

Tune with --validate, which holds out a fifth of the training set and does not read the other two.
"""

import argparse

import jax
import numpy as np
import optax

import luxpy as lux

WIDTH, EPOCHS = 24, 15  # those of NeuralOperator's example


def read(file, name):
    """Return a set's permeability and pressure, each with an axis of features."""
    return tuple(file[f"{name}_{field}"][..., None].astype(np.float32) for field in "au")


def train(a, u, seed, args):
    fno = lux.FourierNeuralOperator(1, 1, WIDTH, (args.modes, args.modes), grid=args.grid, padding=args.padding)
    model = lux.Chain(lux.Standardize.from_data(a, ()), fno, lux.Standardize.from_data(u, (), inverse=True))
    batches = lux.DataLoader((a, u), args.batch_size, shuffle=True, seed=seed)
    steps = EPOCHS * len(batches)
    rate = optax.warmup_cosine_decay_schedule(0, args.rate, steps // 20, steps)
    run = lux.TrainState.create(model, *lux.setup(seed, model), optax.adamw(rate, weight_decay=1e-4))
    return lux.fit(run, lux.RelativeL2Loss(), batches, epochs=EPOCHS)[0]


def error(run, a, u):
    prediction = np.asarray(lux.predict(run.model, a, run.params, run.state))
    return np.mean([np.linalg.norm(got - want) / np.linalg.norm(want) for got, want in zip(prediction, u, strict=True)])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", help="the .npz file")
    parser.add_argument("--validate", action="store_true", help="measure on a part of the training set")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="of the first weights and the batches")
    parser.add_argument("--no-grid", action="store_false", dest="grid", help="leave out the coordinates")
    parser.add_argument("--padding", type=float, default=0.25)
    parser.add_argument("--modes", type=int, default=5, help="on each axis")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--rate", type=float, default=1e-2, help="the highest learning rate")
    args = parser.parse_args()

    with np.load(args.file) as file:
        a, u = read(file, "train")
        if args.validate:
            kept = len(a) * 4 // 5
            unseen = {"validation": (a[kept:], u[kept:])}
            a, u = a[:kept], u[:kept]
        else:
            unseen = {name: read(file, name) for name in ("test", "fine")}

    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, {len(a)} training samples")
    for seed in args.seeds:
        run = train(a, u, seed, args)
        errors = ", ".join(f"{name} {error(run, *data):.4f}" for name, data in unseen.items())
        print(f"seed {seed}, {lux.parameter_count(run.params)} parameters: {errors}", flush=True)


if __name__ == "__main__":
    main()
