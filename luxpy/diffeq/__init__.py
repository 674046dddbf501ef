"""Differential equations with networks inside, solved by Diffrax."""

from luxpy.core.errors import needs_extra

with needs_extra("diffeq", "luxpy.diffeq"):
    import diffrax  # noqa: F401

from luxpy.diffeq.neural import NeuralODE
from luxpy.diffeq.problem import solve
from luxpy.diffeq.shooting import multiple_shooting
from luxpy.diffeq.solution import Solution
from luxpy.diffeq.stochastic import NeuralSDE

__all__ = ["NeuralODE", "NeuralSDE", "Solution", "multiple_shooting", "solve"]
