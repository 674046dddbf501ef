"""Adding histories."""

import numpy as np
import optax
import pytest

import luxpy as lux
from tests.helpers import assert_identical

RUN = lux.TrainState.create(None, 0.0, {}, optax.sgd(0.1))


def objective(model, params, state, goal):
    return (params - goal) ** 2, state, {"k": params}


def arrays(history):
    return history.loss, history.aux, history.validation, history.validation_steps


def test_two_calls_add_up_to_the_history_of_one():
    options = {"validation": 0.5, "evaluate_every": 2}
    run, first = lux.fit(RUN, objective, 1.0, steps=4, **options)
    _, second = lux.fit(run, objective, 1.0, epochs=2, **options)
    both = first + second
    assert_identical(arrays(both), arrays(lux.fit(RUN, objective, 1.0, steps=6, **options)[1]))
    assert (both.first_step, both.stop_reason, len(first.loss)) == (0, "epochs", 4)
    assert_identical(arrays(lux.History() + both + lux.History()), arrays(both))


def test_a_run_that_began_again_is_counted_on_and_gaps_are_nan():
    _, first = lux.fit(RUN, objective, 1.0, steps=3, evaluate=lambda run: {"a": 1})
    _, second = lux.fit(RUN, lambda *given: (*objective(*given)[:2], {}), 1.0, steps=2, evaluate=lambda run: {"b": 2})
    both = first + second
    assert both.validation_steps.tolist() == [3, 5]
    np.testing.assert_equal(both.validation, {"a": [1, np.nan], "b": [np.nan, 2]})
    np.testing.assert_equal(both.aux["k"], [*first.aux["k"], np.nan, np.nan])


def test_what_cannot_be_added():
    first, second = (lux.fit(RUN, objective, 1.0, steps=1, evaluate=lambda run, a=a: {"a": a})[1] for a in (1, [1, 2]))
    with pytest.raises(lux.ShapeError, match="one shape for 'a'"):
        first + second
    with pytest.raises(TypeError, match="unsupported operand"):
        first + 1
