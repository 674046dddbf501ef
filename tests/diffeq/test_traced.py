import jax
import jax.numpy as jnp
import numpy as np

from luxpy.diffeq import solve
from luxpy.diffeq.smoothness import has_many_kinks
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


def test_a_field_reads_the_time_only_if_its_result_depends_on_it():
    def reads_time(f):
        return TracedField.of(f, jnp.ones(2), jnp.zeros(())).reads_time

    assert reads_time(lambda y, t: jnp.where(t > 1, y, 0))
    assert not reads_time(lambda y, t: jax.jit(lambda y, t: -y)(y, jnp.sin(t)))


def test_a_custom_rule_that_closes_over_an_array_is_compared_by_that_array():
    def code(scale):
        slope, f = np.full(2, scale), jax.custom_jvp(lambda y: y)
        f.defjvp(lambda primals, tangents: (primals[0], slope * tangents[0]))
        return TracedField.of(lambda y, t: f(y), jnp.ones(2), jnp.zeros(())).with_rules_compared().code

    assert code(2.0) == code(2.0)
    assert code(2.0) != code(3.0)


def test_only_switches_on_the_state_count_as_kinks():
    def has_kinks(f):
        return has_many_kinks(TracedField.of(f, jnp.ones(8), jnp.zeros(())), jnp.ones(8))

    assert has_kinks(lambda y, t: jax.nn.relu(y))
    assert not has_kinks(lambda y, t: jax.nn.softplus(y) + jnp.where(t > jnp.arange(8), y, 0))
