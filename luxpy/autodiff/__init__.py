"""Derivatives with respect to coordinates, and the analysis of which outputs of a program depend on which inputs.

This package is private. Import the public names from `luxpy`.

A *program* is a jaxpr, the result of tracing a function. An *operation* is one of its equations (`eqn`), and an *atom*
is an input or output of an operation: a variable or a literal.
"""
