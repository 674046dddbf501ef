"""Derivatives with respect to coordinates, and the check that a model keeps its points independent.

This package is private. Import the public names from `luxpy`.

The modules share these terms:

- A *program* is a jaxpr, the result of tracing a function. An *operation* is one of its equations (`eqn`), and an
  *atom* is an input or output of an operation: a variable or a literal.
- A *point* is one position on the leading axes of the coordinates `(..., dim)`. A program *mixes* points if the output
  at one point depends on another point.
- The *owner* of an array's entry is the point that the entry depends on (`owners.py`).
- The *trail* of a value holds its owners and the values that it was computed from (`trails.py`).
- An *order* names a partial derivative, and a *jet* holds a value together with its partial derivatives (`taylor.py`).
"""
