import jax
import jax.numpy as jnp
import pytest

from luxpy.training import tuning


def product(x):
    return x @ x


def recurrent(x):
    return jax.lax.scan(lambda x, _: (x @ x, None), x, length=3)[0]


@pytest.mark.parametrize(
    ("f", "size", "one_thread", "by_eigen"),
    [
        (product, 8, True, jax.__version_info__ < (0, 11)),
        (product, 128, False, False),
        (recurrent, 8, True, False),
        (recurrent, 128, False, False),
    ],
)
def test_the_options_follow_the_shapes_and_keep_the_result(f, size, one_thread, by_eigen):
    traced = jax.jit(f).trace(jnp.eye(size))
    options = tuning.cpu_options(traced.jaxpr)
    assert (tuning._ONE_THREAD in options.items(), tuning._PRODUCTS_BY_EIGEN in options.items()) == (
        one_thread,
        by_eigen,
    )
    assert (traced.lower().compile(options)(jnp.eye(size)) == jnp.eye(size)).all()


def test_an_option_that_this_jax_lacks_is_left_out(monkeypatch):
    monkeypatch.setattr(tuning, "_ONE_THREAD", ("xla_cpu_no_such_option", True))
    traced = jax.jit(product).trace(jnp.eye(2))
    assert tuning.compile_tuned(traced)(jnp.eye(2)).trace() == 2
