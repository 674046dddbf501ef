"""What a stepwise function gets at the masked steps."""

import jax
import pytest

import luxpy as lux
from tests.helpers import normal


@pytest.mark.parametrize("shape", [(2, 3, 4), (6, 4)])
def test_batch_norm_refuses_to_count_the_masked_steps_of_a_stepwise_layer(shape):
    @lux.compact(norm=lux.BatchNorm(4))
    @lux.stepwise
    def model(m, x):
        return m.norm(x.reshape(shape)).reshape(x.shape)

    x = lux.Padded(normal(2, 3, 4), [3, 1])
    params, state = lux.setup(0, model)
    with pytest.raises(lux.StructureError, match=r"^norm = BatchNorm\(4\).*could count the padding"):
        lux.apply(model, x, params, state)
    assert jax.eval_shape(model, x, params, lux.testmode(state))[0].values.shape == (2, 3, 4)
    assert jax.eval_shape(model, x.values, params, state)[0].shape == (2, 3, 4)
