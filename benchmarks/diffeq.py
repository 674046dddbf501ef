"""Time `solve` against plain Diffrax, and "auto" against "tsit5", on problems that are not stiff.

The contenders take turns, and each figure is the median of its runs, compile time left out. Each is timed within a
compiled loop, as in training, and called once from Python, where handing a call between threads can take as long as
the solve.

The time to the first result is that of ten Adam steps, compiling included, each contender in a new process.
A long record of inputs is solved at two lengths, to show how the time and the memory grow.
"""

import argparse
import functools
import statistics
import subprocess
import sys
import time

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optax
from measuring import race

import luxpy as lux
from luxpy.diffeq import solve


def universal():
    model = lux.Chain(lux.Dense(10, 20), lux.Dense(20, 10))
    params, state = lux.setup(0, model, dtype=jnp.float64)
    u0 = np.random.default_rng(0).uniform(size=10)
    return lambda u, p, t: -u + model(u, p, state)[0], u0, np.arange(1.0, 21), lux.ParamVector(params)


def lotka_volterra():
    def f(u, p, t):
        return u * jnp.stack([p[0] - p[1] * u[1], p[3] * u[0] - p[2]])

    return f, np.ones(2), np.linspace(0, 10, 21), jnp.array([1.5, 1, 3, 1])


PROBLEMS = {"universal": universal, "lotka-volterra": lotka_volterra}
SOLVES = 20


def losses(f, u0, times):
    def plain(p, tolerance=1e-6):
        return diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, u, p: f(u, p, t)),
            diffrax.Tsit5(),
            times[0],
            times[-1],
            None,
            u0,
            p,
            saveat=diffrax.SaveAt(ts=times),
            stepsize_controller=diffrax.PIDController(rtol=tolerance, atol=tolerance),
        ).ys

    def ours(solver):
        return lambda p: solve(f, u0, (times[0], times[-1]), p, saveat=times, solver=solver).u

    paths = {"diffrax": plain, "tsit5": ours("tsit5"), "auto": ours("auto")}
    paths["exact"] = functools.partial(plain, tolerance=1e-12)
    return {name: lambda p, path=path: jnp.sum(path(p) ** 2) for name, path in paths.items()}


def looped(f):
    def many(p):
        results = jax.lax.map(lambda shift: f(jax.tree.map(lambda leaf: leaf + shift, p)), 1e-9 * jnp.arange(SOLVES))
        return jax.tree.map(lambda leaf: leaf.mean(axis=0), results)

    return many


def milliseconds(functions, p, rounds):
    calls = [functools.partial(jax.jit(f), p) for f in functions]
    jax.block_until_ready([call() for call in calls])
    return 1e3 * np.array(race(*calls, rounds=rounds))


def errors(functions, exact, p):
    """Return each result's largest error, over the largest entry. A result must be as accurate as Diffrax's."""
    want, *results = (jax.tree.leaves(jax.jit(f)(p))[0] for f in (exact, *functions))
    plain, *ours = found = [float(abs(result - want).max() / abs(want).max()) for result in results]
    if not max(ours) <= 1.1 * plain:
        sys.exit(f"luxpy's errors, {ours}, are larger than Diffrax's, {plain}.")
    return found


def first_result(name):
    """Return the seconds to Diffrax's first gradient, or to the end of ten steps of `minimize` with our solver."""
    f, u0, times, p = universal()
    loss = losses(f, u0, times)[name]
    began = time.perf_counter()
    if name == "diffrax":
        jax.block_until_ready(jax.jit(jax.value_and_grad(loss))(p))
    else:
        jax.block_until_ready(lux.minimize(loss, p, optax.adam(1e-3), maxiters=10).params)
    return time.perf_counter() - began


def print_first_results(runs):
    def in_a_new_process(name):
        return float(subprocess.check_output([sys.executable, __file__, "--first-result-of", name]))

    names = "diffrax", "tsit5", "auto"
    rounds = [[in_a_new_process(name) for name in names] for _ in range(runs)]
    plain, tsit5, auto = map(statistics.median, zip(*rounds, strict=True))
    print("\n| first result | Diffrax, s | tsit5, s | auto, s | tsit5 / Diffrax | auto / Diffrax |")
    print("|---|--:|--:|--:|--:|--:|")
    print(f"| universal | {plain:.1f} | {tsit5:.1f} | {auto:.1f} | {tsit5 / plain:.2f} | {auto / plain:.2f} |")


def print_records(sizes):
    """Time the solve of a record of input samples that are all saved, and its gradient, at several lengths."""
    print("\n| input | samples | solve, s | gradient, s | memory of the solve, MB | of the gradient, MB |")
    print("|---|--:|--:|--:|--:|--:|")
    for kind in "interpolated", "held between stops":
        for size in sizes:
            times, signal = np.arange(size, dtype=float), jnp.asarray(np.random.default_rng(0).normal(size=size))

            def total(rate, signal, kind=kind, times=times):
                def field(u, rate, t):
                    drive = jnp.interp(t, times, signal) if kind == "interpolated" else signal[t.astype(int)]
                    return drive - rate * u

                stops = None if kind == "interpolated" else times
                return jnp.sum(
                    solve(field, 0.0, (0, times[-1]), rate, saveat=times, tstops=stops, solver="tsit5").u ** 2
                )

            compiled = [jax.jit(f).lower(0.1, signal).compile() for f in (total, jax.grad(total))]
            if not all(np.isfinite(f(0.1, signal)) for f in compiled):
                sys.exit("The solve of a record has failed.")
            seconds = race(*(functools.partial(f, 0.1, signal) for f in compiled), rounds=3)
            megabytes = [f.memory_analysis().temp_size_in_bytes / 1e6 for f in compiled]
            print(f"| {kind} | {size:,} | {' | '.join(f'{x:.2f}' for x in (*seconds, *megabytes))} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", nargs="*", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--first-results", type=int, default=3, metavar="RUNS", help="0 leaves them out")
    parser.add_argument("--records", type=int, nargs="*", default=[5_000, 50_000], metavar="SAMPLES")
    parser.add_argument("--first-result-of", help=argparse.SUPPRESS)
    args = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    if args.first_result_of:
        print(first_result(args.first_result_of))
        return

    print(f"jax {jax.__version__}, diffrax {diffrax.__version__}, {jax.devices()[0].device_kind}, float64")
    print("| problem | | Diffrax, ms | tsit5, ms | auto, ms | tsit5 / Diffrax | auto / tsit5 |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for problem in args.problems:
        f, u0, times, p = PROBLEMS[problem]()
        values = losses(f, u0, times).values()
        for kind, (*functions, exact) in (("value", values), ("gradient", [jax.grad(f) for f in values])):
            accuracy = " | ".join(f"{error:.1e}" for error in errors(functions, exact, p))
            print(f"| {problem} | {kind}, its error | {accuracy} | | |")
            in_a_loop = milliseconds(map(looped, functions), p, args.rounds) / SOLVES
            for how, ms in (("in a loop", in_a_loop), ("one call", milliseconds(functions, p, args.rounds))):
                figures = [*(f"{time:.3f}" for time in ms), *(f"{ratio:.2f}" for ratio in ms[1:] / ms[:-1])]
                print(f"| {problem} | {kind}, {how} | {' | '.join(figures)} |", flush=True)
    if args.records:
        print_records(args.records)
    if args.first_results:
        print_first_results(args.first_results)


if __name__ == "__main__":
    main()
