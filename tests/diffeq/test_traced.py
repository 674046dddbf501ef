import jax
import jax.numpy as jnp
import numpy as np

from luxpy.diffeq import solve
from luxpy.diffeq.traced import TracedField
from tests.helpers import assert_close

TABLE = np.linspace(1, 3, 5)


def test_a_backsolve_reads_closed_over_constants_of_any_kind():
    turn, scale = jnp.array([1j, 1j]), jnp.asarray(0.5)

    def end(p):
        def field(u, p, t):
            return p * u * scale * jnp.interp(t, jnp.linspace(0, 1, 5), TABLE) * (turn[0] * turn[1]).real

        return solve(field, 1.0, (0, 1), p, solver="tsit5", sensealg="backsolve").u[0]

    assert_close(jax.value_and_grad(end)(0.7), (np.exp(-0.7), -np.exp(-0.7)), 1e-4)


def test_hidden_constants_are_no_floats_and_keep_their_values():
    y, t = jnp.ones(5), jnp.zeros(())
    field = TracedField.of(lambda y, t: y * TABLE, y, t, hide_constants=True)
    assert [leaf.dtype.kind for leaf in jax.tree.leaves(field)] == ["u"]
    assert_close(field(y, t), TABLE)
