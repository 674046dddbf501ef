#!/usr/bin/env python3
"""Check luxpy against the reference cases. README.md beside this file describes them."""

import argparse
import functools
import json
import operator
import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import luxpy as lux

Tree = Any
RTOL, ATOL = 1e-7, 1e-9


class Mismatch(Exception):
    """luxpy's answer is not the reference's."""


class WithoutUnseenKeys(lux.Wrapper):
    """Causal attention with fewer queries than keys, which luxpy refuses. No query sees the last keys."""

    attention: lux.Layer

    def __call__(self, x: Tree, params: Tree, state: Tree) -> Tree:
        queries, keys = x
        (y, scores), state = self.attention((queries, keys[:, : queries.shape[1]]), params, state)
        return (y, jnp.pad(scores, [(0, 0), (0, 0), (0, 0), (0, keys.shape[1] - queries.shape[1])])), state


def decode(node: Any) -> Tree:
    """Turn JSON into a tree: lists become tuples, and a null among an array's data becomes NaN."""
    if isinstance(node, list):
        return tuple(decode(child) for child in node)
    if not isinstance(node, dict):
        return node
    if "shape" in node and "data" in node:
        return np.array(node["data"], node.get("dtype", "float64")).reshape(node["shape"])
    return {key: decode(child) for key, child in node.items()}


def overlay(state: Tree, arrays: Tree, path: str = "state") -> Tree:
    """Return `state` with `arrays` in place of its entries of the same name."""
    if not isinstance(arrays, dict):
        check_layout(path, state, arrays)
        return arrays
    if missing := sorted(set(arrays) - set(state)):
        raise Mismatch(f"{path} lacks {missing}")
    return {**state, **{key: overlay(state[key], new, f"{path}.{key}") for key, new in arrays.items()}}


def pairs(name: str, got: Tree, want: Tree) -> list[tuple[str, Any, Any]]:
    """Pair the leaves of two trees of one structure, each pair with its path."""
    found: object = jax.tree.structure(got)
    if found != (expected := jax.tree.structure(want)):
        raise Mismatch(f"{name} is {found}, expected {expected}")
    leaves = zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want), strict=True)
    return [(name + jax.tree_util.keystr(path), a, b) for (path, a), b in leaves]


def check_layout(name: str, got: Tree, want: Tree) -> None:
    """Require the same structure, shapes and dtypes."""
    for path, a, b in pairs(name, got, want):
        if a.shape != b.shape or a.dtype != b.dtype:
            raise Mismatch(f"{path} is {a.dtype}{list(a.shape)}, expected {b.dtype}{list(b.shape)}")


def check_values(name: str, got: Tree, want: Tree, *, rtol: float, atol: float) -> None:
    """Require the same layout and close values. Where `want` is NaN, any finite value will do."""
    check_layout(name, got, want)
    for path, leaf, b in pairs(name, got, want):
        a = np.asarray(leaf)
        wrong = ~np.where(np.isnan(b), np.isfinite(a), np.isclose(a, b, rtol=rtol, atol=atol))
        if wrong.any():
            at = tuple(np.argwhere(wrong)[0].tolist())
            count = f"{wrong.sum()} of {wrong.size} differ"
            raise Mismatch(f"{path} at {at} is {a[at]:.12g}, expected {b[at]:.12g} ({count})")


def select(tree: Tree, like: Tree) -> Tree:
    """Keep the parts of `tree` that `like` has: its dict keys, and its entries that are not None."""
    if isinstance(like, dict):
        return {key: select(tree[key], child) for key, child in like.items()}
    if isinstance(like, tuple):
        return tuple(select(a, b) for a, b in zip(tree, like, strict=True))
    return None if like is None else tree


def check(case: dict[str, Any]) -> None:
    """Run one case, and raise at the first difference."""
    close = functools.partial(check_values, rtol=case.get("rtol", RTOL), atol=case.get("atol", ATOL))
    model = eval(case["model"], {"lux": lux, "jnp": jnp, "operator": operator, "functools": functools})
    if case["name"] == "mha_causal_q_kv":
        model = WithoutUnseenKeys(model)
    state: Tree = {}
    if case["kind"] == "layer":
        params, state = lux.setup(0, model, dtype=jnp.float64)
        check_layout("params", params, case["params"])
        state = overlay(state, case["state"])
        state = lux.testmode(state) if case["mode"] == "test" else state

    def forward(params: Tree, x: Tree, state: Tree) -> Tree:
        if case["kind"] == "layer":
            return model(x, params, state)
        return (model(*x) if case["kind"] == "loss" else model(x)), state

    @jax.jit
    def backward(params: Tree, x: Tree, state: Tree, cotangent: Tree) -> Tree:
        _, pullback = jax.vjp(lambda params, x: forward(params, x, state)[0], params, x)
        grad_params, grad_input = pullback(cotangent)
        return grad_params, select(grad_input, case["grad_input"])

    output, new_state = jax.jit(forward)(case["params"], case["input"], state)
    close("output", output, case["output"])
    check_layout("new_state", new_state, state)
    close("new_state", select(new_state, case["new_state"]), case["new_state"])
    if case["cotangent"] is not None:
        grad_params, grad_input = backward(case["params"], case["input"], state, case["cotangent"])
        close("grad_params", grad_params, case["grad_params"])
        close("grad_input", grad_input, case["grad_input"])


def main() -> int:
    """Check the families named on the command line, and return the exit status."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=Path, default=Path(__file__).parent, metavar="DIR", help="folder of cases")
    parser.add_argument("family", nargs="*", help="a file's name without .json (default: all)")
    args = parser.parse_args()
    jax.config.update("jax_enable_x64", True)

    passed = failed = 0
    for family in args.family or sorted(path.stem for path in args.cases.glob("*.json")):
        try:
            cases = decode(json.loads((args.cases / f"{family}.json").read_text()))
        except (OSError, ValueError) as error:
            print(f"{family}: cannot be read: {error}")
            failed += 1
            continue
        for case in cases:
            try:
                check(case)
                passed += 1
            except Exception as error:
                cause = str(error) if isinstance(error, Mismatch) else f"{type(error).__name__}: {error}"
                print(f"{family}/{case['name']}: {' '.join(cause.split())[:500]}", flush=True)
                failed += 1
    print(f"{passed} passed, {failed} failed")
    return 0 if passed and not failed else 1


if __name__ == "__main__":
    sys.exit(main())
