"""Attention with cudnn=True against the plain formula: values, gradients, training, time and memory."""

import functools

import jax
import jax.numpy as jnp
import measuring
import numpy as np
import optax

import luxpy as lux
from gpu_run.comparing import cpu, gpu, normal, relative_error
from gpu_run.part import check, demand, headline, is_rehearsal, row, table, wait_for_turn

TOLERANCES = {"bfloat16": 2e-2, "float16": 3e-3}  # a few roundings
PADDING = np.arange(64) < np.array([40, 0])[:, None, None, None]  # the second sample has no key

# The number of queries, the number of keys, the options and the dtypes.
CASES = {
    "no mask": (32, 64, {"scale": 0.3}, ["bfloat16", "float16"]),
    "causal": (64, 64, {"causal": True}, ["bfloat16"]),
    "odd lengths": (37, 37, {}, ["bfloat16"]),
    'causal="end"': (1, 51, {"causal": "end"}, ["bfloat16"]),
    'causal="end", queries with no key': (64, 40, {"causal": "end"}, ["float16"]),
    "padding": (64, 64, {"mask": PADDING}, ["bfloat16", "float16"]),
    "causal, a mask for each head": (64, 64, {"mask": normal(1, 4, 64, 64) > 0, "causal": True}, ["bfloat16"]),
}


def value_and_gradients(arrays, **options):
    """Compile attention with its backward pass for q, k, v and the cotangent."""

    def both(q, k, v, cotangent):
        y, pull_back = jax.vjp(functools.partial(lux.kernels.scaled_dot_product_attention, **options), q, k, v)
        return y, *pull_back(cotangent)

    lowered = jax.jit(both).lower(*arrays)
    if options.get("cudnn") and not is_rehearsal():
        demand("__cudnn$fmha" in lowered.as_text(), "the program does not call cuDNN")
    return lowered.compile()


def inputs(batch, queries, keys, heads, features, dtype):
    lengths = queries, keys, keys, queries
    return [normal(batch, length, heads, features, seed=i).astype(jnp.dtype(dtype)) for i, length in enumerate(lengths)]


def compare_case(cells, queries, keys, options, dtype):
    arrays = inputs(2, queries, keys, 4, 32, dtype)
    narrow, wide = jax.device_put(arrays, gpu()), jax.device_put(lux.f32(arrays), cpu())
    got = value_and_gradients(narrow, cudnn=True, **options)(*narrow)
    want = value_and_gradients(wide, **options)(*wide)
    errors = [relative_error(*pair) for pair in zip(got, want, strict=True)]
    cells += [f"{error:.1e}" for error in errors]
    demand(all(error <= TOLERANCES[dtype] for error in errors), f"an error is above {TOLERANCES[dtype]}")


def losses_of_fit(device, cudnn):
    model = lux.MixedPrecision(lux.MultiHeadAttention(64, 2, causal=True, cudnn=cudnn), jnp.bfloat16)
    with jax.default_device(cpu()):
        run = lux.TrainState.create(model, *lux.setup(0, model), optax.adam(1e-2))
    x = normal(4, 32, 64)
    return np.asarray(lux.fit(jax.device_put(run, device), lux.MSELoss(), (x, x), steps=20, progress=False)[1].loss)


def compare():
    print("Each figure is the relative error of `cudnn=True` on the GPU, against the plain formula in float32 on the")
    print(f"CPU. The limits are {TOLERANCES['bfloat16']} for bfloat16 and {TOLERANCES['float16']} for float16.")
    table("case", "output", "gradient by q", "by k", "by v", "result")
    for name, (queries, keys, options, dtypes) in CASES.items():
        for dtype in dtypes:
            with check(f"{name}, {dtype}") as cells:
                compare_case(cells, queries, keys, options, dtype)

    table("`fit` with `cudnn=True`", "error of 20 losses", "result")
    want = losses_of_fit(cpu(), cudnn=False)
    for name, device in {"on the GPU": gpu(), "on the CPU": cpu()}.items():
        with check(name) as cells:
            error = relative_error(losses_of_fit(device, cudnn=True), want)
            cells.append(f"{error:.1e}")
            demand(error <= TOLERANCES["bfloat16"], "the error is too large")
    time_both()


def time_both():
    batch, length, heads, features = (2, 64, 2, 16) if is_rehearsal() else (4, 2048, 8, 64)
    arrays = jax.device_put(inputs(batch, length, length, heads, features, "bfloat16"), gpu())
    programs = [value_and_gradients(arrays, causal=True, cudnn=cudnn) for cudnn in (False, True)]
    wait_for_turn()
    seconds = measuring.race(*(functools.partial(program, *arrays) for program in programs), calls=10, rounds=7)

    print(f"\nCausal attention with its gradients, in bfloat16, for q, k and v of shape {arrays[0].shape}:")
    table("path", "µs", "temporary memory, MB")
    for name, program, time in zip(("plain", "`cudnn=True`"), programs, seconds, strict=True):
        row(name, f"{1e6 * time:,.0f}", f"{program.memory_analysis().temp_size_in_bytes / 1e6:,.1f}")
    headline(f"The time with `cudnn=True`, over that of the plain formula: {seconds[1] / seconds[0]:.2f}.")
