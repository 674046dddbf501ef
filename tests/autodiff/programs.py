"""Small functions from `(points, 4)` to the same shape, for the tests of the check for mixed points."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

W = np.random.default_rng(1).normal(size=(4, 4)) / 2
GRID = np.linspace(-3, 3, 7)


def linear_primitive(name, f, *, in_numpy=False):
    """Return a symmetric linear operation that luxpy cannot know. Only one in NumPy has a rule for `vmap`."""
    primitive = Primitive(name)
    primitive.def_impl((lambda x: jnp.asarray(f(np.asarray(x)))) if in_numpy else f)
    primitive.def_abstract_eval(lambda x: x)
    ad.deflinear(primitive, lambda cotangent: [primitive.bind(cotangent)])
    mlir.register_lowering(primitive, mlir.lower_fun(f, multiple_results=False))
    if in_numpy:
        batching.primitive_batchers[primitive] = lambda xs, axes: (jax.vmap(f, axes[0])(*xs), 0)
    return primitive.bind


def with_rule(f, tangent):
    wrapped = jax.custom_jvp(lambda x: f(x))
    wrapped.defjvp(lambda xs, ts: (wrapped(*xs), tangent(*xs, *ts)))
    return wrapped


def on_host(x):
    """Return the sine from a callback, which runs in a thread where float64 may be off."""
    narrow = x.astype(jnp.float32)
    result = jax.ShapeDtypeStruct(x.shape, narrow.dtype)
    return jax.pure_callback(np.sin, result, narrow, vmap_method="expand_dims").astype(x.dtype)


def newton(square, start):
    def goes_on(root):
        return jnp.abs(root**2 - square).max() > 1e-13

    return lax.while_loop(goes_on, lambda root: (root + square / root) / 2, start)


def root(y, tangent_solve=lambda g, t: t / g(jnp.ones_like(t))):
    square = 1 + jnp.sin(y) ** 2
    return lax.custom_root(lambda x: x**2 - square, jnp.ones_like(y), lambda _, x: newton(square, x), tangent_solve)


def dense_solve(g, t):
    return jnp.linalg.solve(jax.jacfwd(g)(t).reshape(t.size, t.size), t.ravel()).reshape(t.shape)


def matrices(y):
    """A positive definite matrix for each point."""
    return jnp.diag(jnp.arange(1.0, 5)) + y[:, :, None] * y[:, None]


def repeat(step, start, count=3):
    return lax.while_loop(lambda c: c[0] < count, lambda c: (c[0] + 1, step(c[1])), (0, start))[1]


def over_rows(step, y):
    return lax.while_loop(lambda c: c[0] < len(y), lambda c: (c[0] + 1, step(*c)), (0, jnp.zeros_like(y)))[1]


def rotate_carry(y, last):
    """A value needs three steps to reach the end of this carry."""
    zero = jnp.zeros_like(y)
    return lax.scan(lambda c, _: ((y, c[0], last(c[1])), None), (zero, zero, zero), length=3)[0][2]


def centre(y):
    return y - y.mean(0)


def rows(y):
    return jnp.arange(len(y))


def across_points(y):
    return 3 * jnp.eye(len(y)) + 0.3


# Each entry of a result depends on its own row alone.
APART = {
    "dense": lambda y: jnp.tanh(y @ W),
    "set": lambda y: jnp.zeros_like(y).at[:, 0].set(jnp.sin(y[:, 1])).at[:, 1:].add(y[:, :3]),
    "set by rows": lambda y: y.at[rows(y), y.argmax(1)].set(y[:, 0] ** 2),
    "set one point": lambda y: y.at[1].set(jnp.sin(y[1])),
    "set under vmap": jax.vmap(lambda y: y.at[y.argmin()].add(y[0] ** 2)),
    "update slice": lambda y: lax.dynamic_update_slice(y, jnp.sin(y[:2, :2]), (0, 1)),
    "slice under vmap": jax.vmap(lambda y: y * lax.dynamic_slice(y, (y.argmax(),), (2,)).sum()),
    "pick by rows": lambda y: y * y[rows(y), y.argmax(1)][:, None],
    "take along": lambda y: y * jnp.take_along_axis(y, y.argsort(1), 1),
    "table": lambda y: y * jnp.asarray(W)[(y[:, 0] > 0).astype(int)],
    "interp": lambda y: y * jnp.interp(y, GRID, np.cos(GRID)),
    "own table": jax.vmap(lambda y: jnp.interp(y, GRID, jnp.cos(GRID * y[0]))),
    "sort": lambda y: jnp.sort(y, 1) * y,
    "top_k": lambda y: y * lax.top_k(y, 2)[0][:, 1:],
    "cumulative": lambda y: jnp.cumsum(y, 1) + lax.cummax(y, 1),
    "fft": lambda y: jnp.fft.irfft(jnp.fft.rfft(y) ** 2) / 4,
    "pad": lambda y: jnp.pad(y, ((0, 0), (1, 0)))[:, :4] * jnp.pad(y, ((0, 0), (0, 1)), "reflect")[:, 1:],
    "pad and cut": lambda y: jnp.cos(jnp.pad(y, ((2, 1), (0, 0))))[2:-1],
    "halves": lambda y: jnp.concatenate([jnp.sin(y[:2]), y[2:] ** 2]),
    "doubled": lambda y: jnp.multiply(*jnp.split(jnp.sin(jnp.concatenate([y, y + 1]) @ W), 2)),
    "flattened": lambda y: jnp.sin(y.T.ravel()).reshape(4, -1).T,
    "tiled": lambda y: jnp.tile(y, (1, 2))[:, 1:5] * jnp.repeat(y, 2, 1)[:, :4],
    "convolved": jax.vmap(lambda y: jnp.convolve(y, y[:3], "same")),
    "pooled": lambda y: lax.reduce_window(y**2, 0.0, lax.add, (1, 2), (1, 1), "SAME"),
    "solve": lambda y: jnp.linalg.solve(matrices(y), y[..., None])[..., 0],
    "many right sides": lambda y: jnp.linalg.solve(np.eye(4) * 3 + W, y.T).T,
    "triangular": lambda y: jax.scipy.linalg.solve_triangular(np.eye(4) * 3 + W, y.T).T,
    "cholesky": lambda y: jnp.linalg.cholesky(matrices(y)).sum(1),
    "eigenvalues": lambda y: jnp.linalg.eigvalsh(matrices(y)) / 4,
    "determinant": lambda y: y * jnp.linalg.slogdet(matrices(y))[1][:, None] / 4,
    "qr": lambda y: jnp.linalg.qr(matrices(y))[0][:, 1],
    "diagonal of a Gram matrix": lambda y: y * jnp.diagonal(y @ y.T)[:, None] / 4,
    "newton": lambda y: newton(1 + jnp.sin(y) ** 2, jnp.ones_like(y)),
    "newton under vmap": jax.vmap(lambda y: newton(1 + jnp.sin(y) ** 2, jnp.ones_like(y))),
    "root": root,
    "root under vmap": jax.vmap(functools.partial(root, tangent_solve=dense_solve)),
    "late carry": lambda y: rotate_carry(y, jnp.sin),
    "loop over features": lambda y: lax.fori_loop(1, 4, lambda i, h: h.at[:, i].set(jnp.sin(h[:, i - 1])), y),
    "while over points": lambda y: over_rows(lambda i, h: h.at[i].set(jnp.sin(y[i]) * y[i, 0]), y),
    "loop over points": lambda y: lax.fori_loop(0, len(y), lambda i, h: h.at[i].set(jnp.sin(h[i])), y),
    "scan over features": lambda y: lax.scan(lambda c, x: (jnp.sin(c + x),) * 2, y[:, 0], y.T)[1].T,
    "map in batches": lambda y: lax.map(lambda y: y * y.sum() / 4, y, batch_size=3),
    "map in a map": lambda y: lax.map(lambda row: lax.map(lambda x: jnp.sin(x * row[0]), row), y),
    "map with a counter": lambda y: lax.scan(lambda i, y: (i + 1, jnp.sin(i * y)), 1.0, y)[1],
    "switch": lambda y: lax.switch((y.sum() > 0).astype(int), [jnp.sin, jnp.cos], y),
    "cond under vmap": jax.vmap(lambda y: lax.cond(y[0] > 0, jnp.sin, lambda y: y * y[1], y)),
    "checkpoint": jax.checkpoint(lambda y: jnp.sin(y) * y[:, ::-1]),
    "inner gradient": jax.grad(lambda y: jnp.sin(y @ W).sum()),
    "statistics without a derivative": lambda y: jnp.where(y > y.mean(0), y**2, y) + jnp.floor(y.max()),
    "special functions": lambda y: jax.scipy.special.i0e(y) + jax.scipy.special.log_ndtr(y) + jnp.sinc(y),
    "callback with a rule": with_rule(on_host, lambda x, t: jnp.cos(x) * t),
    "checkpoint in a rule": with_rule(jnp.sin, jax.checkpoint(lambda x, t: jnp.cos(x) * t)),
}

MIXING = {
    "mean": centre,
    "reversal": lambda y: y[::-1],
    "roll": lambda y: jnp.roll(y, 1, 0),
    "scrambled": lambda y: y.T.reshape(y.shape) + y,
    "first point": lambda y: jnp.broadcast_to(y[0], y.shape),
    "set": lambda y: y.at[0].set(y[1]),
    "permuted by set": lambda y: jnp.zeros_like(y).at[rows(y)[::-1]].set(y),
    "segment sum": lambda y: jax.ops.segment_sum(y, rows(y) // 2, len(y)),
    "histogram": lambda y: y + jnp.zeros((2, 4)).at[(y[:, 0] > 9).astype(int)].add(y)[0],
    "update slice": lambda y: lax.dynamic_update_slice(y, y[:2], (1, 0)),
    "dynamic slice": lambda y: y * lax.dynamic_slice(y, (y[:, 0].argmax(), 0), (1, 4)),
    "gather": lambda y: y + y[(y[:, 0].argmax() + 1 + rows(y)) % len(y)],
    "take along": lambda y: jnp.take_along_axis(y, y.argsort(0), 0),
    "interp": lambda y: y * jnp.interp(y, jnp.linspace(-3, 3, len(y)), y[:, 0]),
    "sort": lambda y: jnp.sort(y, 0),
    "median": lambda y: y - jnp.median(y, 0),
    "top_k": lambda y: y + lax.top_k(y.T, 1)[0].T,
    "cumulative": lambda y: lax.cumlogsumexp(y, 0),
    "associative scan": lambda y: lax.associative_scan(jnp.add, y),
    "fft": lambda y: jnp.fft.fft2(y).real / 4,
    "shift by pad": lambda y: lax.pad(y, 0.0, [(1, -1, 0), (0, 0, 0)]),
    "neighbours by pad": lambda y: y + jnp.pad(y, ((1, 0), (0, 0)), "edge")[:-1],
    "filler of a pad": lambda y: lax.pad(y, y[0, 0], [(0, 0, 0), (1, -1, 0)]),
    "gram": lambda y: y * jnp.tanh(y @ y.T).mean(1, keepdims=True),
    "solve": lambda y: jnp.linalg.solve(across_points(y), y),
    "solve by a matrix of points": lambda y: jnp.linalg.solve(across_points(y) + jnp.tanh(y[:, :1]) / 4, y),
    "triangular": lambda y: jax.scipy.linalg.solve_triangular(across_points(y), y),
    "qr": lambda y: jnp.linalg.qr(y + jnp.eye(*y.shape))[0],
    "singular values": lambda y: y / jnp.linalg.svd(y + jnp.eye(*y.shape), compute_uv=False)[0],
    "conjugate gradients": lambda y: jax.scipy.sparse.linalg.cg(lambda x: x + x.mean(0), y, tol=1e-14)[0],
    "while": lambda y: repeat(lambda h: jnp.tanh(centre(h) + y), jnp.zeros_like(y)),
    "late carry": lambda y: rotate_carry(y, centre),
    "previous step": lambda y: lax.scan(lambda c, x: (x, c), jnp.zeros(4), y)[1],
    "map with a closure": lambda y: lax.map(lambda row: row * y[0], y),
    "map over pairs": lambda y: lax.map(lambda pair: pair[0] * pair[1], (y, y[::-1])),
    "reversal before a map": lambda y: lax.map(jnp.sin, y[::-1]),
    "cond": lambda y: lax.cond(y[0, 0] > 99, jnp.sin, centre, y),
    "checkpoint": jax.checkpoint(centre),
    "root": lambda y: root(centre(y)),
    "custom_jvp": with_rule(centre, lambda x, t: centre(t)),
    "rule": with_rule(jnp.sin, lambda x, t: centre(t)),
    "rule at second order": with_rule(jnp.sin, lambda x, t: t * (x**2).mean(0)),
    "rule under stop_gradient": with_rule(jnp.sin, lambda x, t: t + lax.stop_gradient(t.mean(0))),
    "own primitive": linear_primitive("centre", centre),
    "loop over neighbours": lambda y: over_rows(lambda i, h: h.at[i].set(y[i] * y[i - 1]), y),
    "loop that shifts": lambda y: lax.fori_loop(0, len(y), lambda i, h: h.at[i].set(y[i - 1]), jnp.zeros_like(y)),
    "inner gradient": jax.grad(lambda y: jnp.sin(y.sum(0)).sum()),
}

# The check cannot see into these, or sees a derivative that does not match the value.
OPAQUE = {
    "own primitive in NumPy": linear_primitive("thrice", lambda y: 3 * y, in_numpy=True),
    "mixing primitive in NumPy": linear_primitive("centre", centre, in_numpy=True),
    "root with a dense Jacobian": functools.partial(root, tangent_solve=dense_solve),
    "rule that mixes by a matrix": with_rule(jnp.sin, lambda x, t: across_points(x) @ t),
}
