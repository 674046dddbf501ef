import operator

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

import luxpy as lux
from luxpy.testing import check_layer
from tests.helpers import assert_close, normal

CELLS = [
    lux.RNNCell(2, 3),
    lux.GRUCell(2, 3, train_state=True),
    lux.LSTMCell(2, 3, train_state=True, train_memory=True),
]


def setup_with_noise(model, **options):
    """Set up, with trained initial carries that are not zero."""
    params, state = lux.setup(0, model, **options)
    return jax.tree.map(lambda leaf: leaf + 0.3, params), state


def by_hand(cell, params, sequence, carry=None):
    """Return the outputs and the last carry for one sequence, by a Python loop."""
    carry, outputs = carry or cell.initial_carry(np.zeros(2, np.float32), params), []
    for x in sequence:
        (y, carry), _ = lux.apply(cell, (x, carry), params, {})
        outputs.append(y)
    return np.reshape(outputs, (-1, 3)), carry


@pytest.mark.parametrize(
    ("layer", "x"),
    [
        *[(cell, normal(4, 2)) for cell in CELLS],
        (lux.Recurrence(lux.LSTMCell(2, 3, use_bias=False), return_carry=True), normal(2, 3, 2)),
        (lux.Recurrence(lux.LSTMCell(2, 3), return_sequence=True), lux.Padded(normal(4, 2, 2), [2, 1, 0, 2])),
        (lux.BidirectionalRNN(lux.GRUCell(2, 3), lux.RNNCell(2, 1)), lux.Padded(normal(2, 3, 2), [3, 1])),
    ],
    ids=lambda value: type(value).__name__,
)
def test_the_contract(layer, x):
    check_layer(layer, x)


def test_the_lstm_equals_flaxs():
    model, x = lux.Recurrence(lux.LSTMCell(2, 3), return_sequence=True), normal(4, 6, 2)
    params, state = lux.setup(0, model)
    gates = [
        np.split(np.asarray(part), 4, axis=-1)
        for part in (params["weight_ih"], params["weight_hh"], params["bias_ih"] + params["bias_hh"])
    ]
    theirs = {}
    for name, from_x, from_h, bias in zip("ifgo", *gates, strict=True):
        theirs |= {f"i{name}": {"kernel": from_x}, f"h{name}": {"kernel": from_h, "bias": bias}}
    with jax.default_matmul_precision("highest"):
        assert_close(model(x, params, state)[0], nn.RNN(nn.LSTMCell(3)).apply({"params": {"cell": theirs}}, x))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("cell", CELLS, ids=repr)
@given(mask=st.lists(st.booleans(), min_size=12, max_size=12))
def test_a_masked_batch_equals_a_loop_over_each_sequences_real_steps(cell, reverse, mask):
    model = lux.Recurrence(cell, return_sequence=True, return_carry=True, reverse=reverse)
    params, state = setup_with_noise(model)
    mask, direction = np.reshape(mask, (3, 4)), -1 if reverse else 1
    x = np.where(mask[..., None], normal(3, 4, 2), np.nan)
    (y, carry), _ = jax.device_get(lux.apply(model, lux.Padded(x, mask=mask), params, state))
    assert (y.values[~mask] == 0).all()
    for row in range(3):
        outputs, last = by_hand(cell, params, x[row, mask[row]][::direction])
        assert_close((y.values[row, mask[row]], tuple(part[row] for part in carry)), (outputs[::direction], last))


def test_nan_in_the_padding_leaves_outputs_and_gradients_finite():
    model = lux.Chain(
        lux.Dense(2, 2, lux.tanh),
        lux.BidirectionalRNN(lux.GRUCell(2, 3), connection=operator.add),
        lux.Dense(3, 2),
        lux.Recurrence(lux.LSTMCell(2, 3)),
    )
    params, state = lux.setup(0, model)

    @jax.jit
    def value_and_grads(x):
        return jax.value_and_grad(lambda params, x: model(lux.Padded(x, [4, 2, 0]), params, state)[0].sum(), (0, 1))(
            params, x
        )

    x = normal(3, 4, 2)
    dirty = x.copy()
    dirty[1, 2:], dirty[2] = np.nan, np.inf
    assert_close(value_and_grads(dirty), value_and_grads(x))


@pytest.mark.parametrize("cell", CELLS, ids=repr)
def test_length_zero_gives_the_initial_carry(cell):
    model = lux.Recurrence(cell, return_carry=True)
    params, state = setup_with_noise(model)
    x = lux.Padded(np.full((2, 3, 2), np.nan), [0, 0])
    first = cell.initial_carry(np.zeros((2, 2), np.float32), params)
    assert_close(lux.apply(model, x, params, state)[0], (first[0], first))
    given = tuple(normal(2, 3, seed=i) for i in range(len(first)))
    assert_close(lux.apply(model, (x, given), params, state)[0], (given[0], given))


@pytest.mark.parametrize("cell", CELLS, ids=repr)
def test_a_carry_continues_a_sequence(cell):
    model, x = lux.Recurrence(cell, return_carry=True), normal(2, 6, 2)
    params, state = setup_with_noise(model)
    (_, carry), _ = lux.apply(model, x[:, :3], params, state)
    assert_close(lux.apply(model, (x[:, 3:], carry), params, state), lux.apply(model, x, params, state))


@pytest.mark.parametrize("batch", [2, 4])
def test_it_is_one_scan_whatever_the_length(batch):
    model = lux.Recurrence(lux.LSTMCell(2, 3))
    short, long = (jax.jit(model).lower(np.ones((batch, n, 2)), *lux.setup(0, model)).as_text() for n in (10, 1000))
    assert short.count("stablehlo.while") + short.count("custom_call @luxpy_cell") == 1
    assert short.count("\n") == long.count("\n")


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("wide", ["x", "params", "carry"])
def test_the_carry_promotes(wide):
    model = lux.Recurrence(lux.LSTMCell(2, 3), return_carry=True)
    parts = {"x": normal(2, 4, 2), "params": lux.setup(0, model)[0], "carry": (normal(2, 3),) * 2}
    parts[wide] = lux.f64(parts[wide])
    result, _ = jax.eval_shape(model, (parts["x"], parts["carry"]), parts["params"], {})
    assert {leaf.dtype for leaf in jax.tree.leaves(result)} == {np.dtype(np.float64)}


class Classifier(lux.Layer):
    cell: lux.LSTMCell
    head: lux.Dense

    def __call__(self, x, params, state):
        (y, carry), cell = self.cell(x[:, 0], params["cell"], state["cell"])
        for step in range(1, x.shape[1]):
            (y, carry), cell = self.cell((x[:, step], carry), params["cell"], cell)
        y, head = self.head(y, params["head"], state["head"])
        return y, {"cell": cell, "head": head}


def test_a_users_container_has_a_gradient_whether_its_state_is_returned_or_dropped():
    model, x = Classifier(lux.LSTMCell(10, 20), lux.Dense(20, 30, lux.sigmoid)), normal(16, 20, 10, dtype=np.float64)
    params, state = lux.setup(0, model)

    def with_state(params):
        y, new_state = model(x, params, state)
        return y.sum(), new_state

    returned, new_state = jax.grad(with_state, has_aux=True)(params)
    dropped = jax.grad(lambda params: model(x, params, state)[0].sum())(params)
    scanned = lux.Chain(cell=lux.Recurrence(model.cell), head=model.head)
    assert new_state == state
    assert_close(returned, dropped)
    assert_close(returned, jax.jit(jax.grad(lambda params: scanned(x, params, state)[0].sum()))(params), 1e-4)


def test_initial_weights_are_uniform_and_the_first_carry_is_zero():
    params, _ = lux.setup(0, lux.LSTMCell(3, 100, train_state=True))
    assert not params.pop("hidden_state").any()
    assert all(scipy.stats.kstest(np.ravel(leaf), "uniform", (-0.1, 0.2)).pvalue > 0.001 for leaf in params.values())
    assert not np.allclose(params["bias_ih"], params["bias_hh"])


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.ones((2, 0, 2)), "at least one time step"),
        (np.ones((0, 2, 2)), "at least one sequence"),
        (np.ones((5, 2)), "return_sequence=True"),
        ((np.ones((4, 5, 2)), np.ones((4, 3))), "a tuple of 2 as the carry"),
        ((np.ones((4, 5, 2)), (np.ones((4, 3)),)), "a tuple of 2 as the carry"),
        ((np.ones((4, 5, 2)), (np.ones((1, 3)),) * 2), r"shapes \[\(4, 3\), \(4, 3\)\]"),
    ],
)
def test_mistakes_are_named(x, message):
    model = lux.Recurrence(lux.LSTMCell(2, 3))
    with pytest.raises(lux.LuxError, match=message):
        model(x, *lux.setup(0, model))


@pytest.mark.parametrize("bad", [-1, 4, 1.5])
def test_a_bad_length_raises_or_under_jit_gives_nan(bad):
    model, x = lux.Recurrence(lux.GRUCell(2, 3)), normal(2, 3, 2)
    with pytest.raises(lux.RangeError, match=rf"Padded expects whole lengths from 0 to 3, but got {bad} at \[1\]"):
        lux.Padded(x, [2, bad])
    y = jax.jit(lambda lengths: model(lux.Padded(x, lengths), *lux.setup(0, model))[0])(jnp.array([2, bad]))
    assert np.isnan(y).tolist() == [[False] * 3, [True] * 3]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: lux.Padded(np.ones((2, 3, 1))), "either `lengths` or `mask`"),
        (lambda: lux.Padded(np.ones((2, 3, 1)), np.ones((2, 3), bool)), "mask="),
        (lambda: lux.Padded(np.ones((1, 2, 1)), mask=[[0, 2]]), "a boolean mask"),
        (lambda: lux.Padded.from_sequences([np.ones((2, 3)), np.ones((2, 4))]), "Put time first"),
        (lambda: lux.WrappedFunction(jnp.sin)(lux.Padded(np.ones((1, 2, 1)), [1]), {}, {}), r"a Padded.*\.values"),
    ],
)
def test_mistakes_with_padding_are_named(build, message):
    with pytest.raises(lux.LuxError, match=message):
        build()


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("name", ["LSTMCell", "GRUCell"])
@pytest.mark.parametrize("batch", [2, 4])  # on either side of the hidden size, where the layout changes
def test_the_fused_scan_equals_the_textbook_formula_up_to_third_derivatives(name, batch):
    model = lux.Recurrence(getattr(lux, name)(2, 3))
    point = lux.setup(0, model, dtype=jnp.float64)[0], normal(batch, 3, 2, dtype=float)

    def textbook(p, xs):
        def step(carry, x):
            (h, c), sigmoid = carry, jax.nn.sigmoid
            from_x, from_h = x @ p["weight_ih"] + p["bias_ih"], h @ p["weight_hh"] + p["bias_hh"]
            if name == "GRUCell":
                r, z = jnp.split(sigmoid(from_x + from_h)[:, :6], 2, axis=1)
                return ((1 - z) * jnp.tanh(from_x[:, 6:] + r * from_h[:, 6:]) + z * h, c), None
            i, f, g, o = jnp.split(from_x + from_h, 4, axis=1)
            c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
            return (sigmoid(o) * jnp.tanh(c), c), None

        return jax.lax.scan(step, (jnp.zeros((batch, 3)),) * 2, xs.swapaxes(0, 1))[0][0]

    def derivatives(f):
        def along_a_line(t):
            return f(*jax.tree.map(lambda leaf: leaf + t * jnp.cos(9 * leaf), point)).sum()

        third = jax.jacfwd(jax.grad(jax.jacfwd(along_a_line)))(0.0)
        return third, jax.grad(lambda x: f(point[0], x).sum())(point[1])

    assert_close(
        jax.jit(lambda: derivatives(lambda p, x: model(x, p, {})[0]))(), jax.jit(lambda: derivatives(textbook))(), 1e-10
    )


@pytest.mark.parametrize("batch", [2, 4])
@pytest.mark.parametrize("cell", CELLS, ids=repr)
def test_integer_inputs_have_the_gradient_of_floats(cell, batch):
    model, x = lux.Recurrence(cell), (normal(batch, 3, 2) > 0).astype(np.uint8)
    params, state = lux.setup(0, model)
    gradient = jax.jit(jax.grad(lambda params, x: model(x, params, state)[0].sum()))
    assert_close(gradient(params, x), gradient(params, x.astype(np.float32)))
