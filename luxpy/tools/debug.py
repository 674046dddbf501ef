"""Finding the layer in which a NaN or an infinity first appears.

Every array that enters or leaves a layer passes through a *probe*: a JAX primitive that returns its argument and
checks that the values are finite. The tangents and cotangents of a probe pass through probes too. So the check covers
derivatives of any order, in forward and reverse mode, and works under `vmap` and Remat.
"""

import contextlib
import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from luxpy.backend.platforms import is_eager
from luxpy.core.calls import Call, Frame, intercepting, subject
from luxpy.core.errors import DivergenceError, naming, warn
from luxpy.core.layer import Layer, check_layer_given
from luxpy.core.padded import Padded, where
from luxpy.core.trees import Tree, dotted
from luxpy.layers.wrappers import Transparent


@naming("debug")
def debug(model: Layer) -> Layer:
    """Wrap a model so that it raises an error at the first layer that gives a NaN or an infinity.

    The wrapped model checks the output of each layer, and under `jax.grad` or `jax.jvp` also the derivatives. It raises
    `DivergenceError`, whose message tells whether the layer produced the value itself, or received it from its input,
    its params, its state or the loss. The masked steps of a `Padded` are not checked.

    The wrapped model is slow, because it runs without compilation. Inside compiled code, such as `jax.jit` or
    `lux.fit`, it cannot check anything and warns instead. Run such code inside `with jax.disable_jit():`.

    Args:
        model: Any layer.

    Returns:
        A layer with the same input, output, params and state as `model`.

    Examples:
        >>> model = lux.debug(lux.Chain(lux.NoOp(), jnp.log, lux.Dense(1, 1)))
        >>> try:
        ...     model(-jnp.ones((4, 1)), *lux.setup(0, model))
        ... except lux.DivergenceError as error:
        ...     print(error.path)
        layer_2
    """
    if isinstance(model, Debug):
        return model
    return Debug(check_layer_given(model))


class Debug(Transparent):
    """The wrapper that `debug` returns."""

    lux_transparent = True

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
        # Under jax.jit the probes cannot work, and disabling jit would only unroll every scan into the compiled code.
        without_jit = jax.disable_jit() if is_eager() else contextlib.nullcontext()
        with intercepting(_watch), without_jit:
            return self.layer(x, params, state)


@dataclasses.dataclass(eq=False)
class _Visit:
    """One call of a layer.

    Attributes:
        subject: The layer's path and repr, for the error message.
        path: The layer's path.
        received: For each pass `(derivative, backward)`, the role and the description of the first array that entered
            the layer with a value that is not finite.
    """

    subject: str
    path: str
    received: dict[tuple[bool, bool], tuple[str, str]] = dataclasses.field(default_factory=dict)


class _Spot(NamedTuple):
    """Which array a probe checks."""

    visit: _Visit
    role: str  # "input", "params", "state" or "output"
    name: str
    derivative: bool = False  # whether the array is a tangent or a cotangent
    backward: bool = False  # whether it is a cotangent


def _watch(frame: Frame, call: Call) -> tuple[Any, Tree]:
    """Call one layer, with probes on its input, params, state and output."""
    params, state = frame.params, frame.state
    visit = _Visit(subject(frame.layer, frame.path), dotted(frame.path))
    x = _probed(frame.x, visit, "input")
    probed_params = _probed(params, visit, "params")
    _probed(state, visit, "state")

    is_inside_wrapper = frame.parent is not None and () in frame.parent.layer._lux_children
    if is_inside_wrapper:
        frame.params = params = probed_params
    else:
        # The children's dicts are passed on unchanged. If one layer object stands at several paths, the identity of
        # its params dict is what tells those paths apart.
        children = {place[0] for place in frame.layer._lux_children if place}
        params = {name: params[name] if name in children else probed_params[name] for name in params}
    frame.x = x

    result = call(x, params, state)
    if not (isinstance(result, tuple) and len(result) == 2):
        return result  # the usual check of a layer's result reports this mistake
    y, new_state = result
    return _probed(y, visit, "output"), new_state


def _probed(tree: Tree, visit: _Visit, role: str) -> Tree:
    """Pass every floating-point array of a pytree through a probe."""

    def probe(path: tuple[Any, ...], leaf: Any) -> Any:
        if isinstance(leaf, Padded):
            real_steps = probe(path, where(leaf.mask, leaf.values))
            return Padded(where(leaf.mask, real_steps, leaf.values), mask=leaf.mask)
        if not (isinstance(leaf, jax.Array | np.ndarray) and jnp.issubdtype(leaf.dtype, jnp.inexact)):
            return leaf
        return _probe.bind(jnp.asarray(leaf), spot=_Spot(visit, role, dotted((role, *path))))

    return jax.tree.map_with_path(probe, tree, is_leaf=lambda node: isinstance(node, Padded))


# The advice for a value that a layer received, by the role of the array that held the value.
_ORIGINS = {
    "input": "The cause lies before this layer: check the data, and any code that prepares this input.",
    "params": "Restore finite params. If training made them diverge, lower the learning rate or clip the gradients.",
    "state": "Restore a finite state.",
    "output": "The cause lies after this layer: check the loss, and any code that uses this output.",
}


def _look(array: jax.Array, *, spot: _Spot) -> jax.Array:
    """Run a probe. Raise if a value that is not finite leaves the layer.

    Such a value is only recorded when it enters the layer, because the layer may remove it, as `jnp.nan_to_num` does.
    """
    values = np.asarray(array)
    not_finite = ~np.isfinite(values)
    if not not_finite.any():
        return array

    what = f"`{spot.name}`"
    if spot.derivative:
        what = f"the gradient of {what}" if spot.backward else f"the derivative of {what}"
    found = f"{values[not_finite][0]} in {what} ({not_finite.sum()} of {not_finite.size} entries)"
    visit, current_pass = spot.visit, (spot.derivative, spot.backward)

    # In the backward pass, values enter a layer at its output and leave it at its input and params.
    is_entering = spot.role == "output" if spot.backward else spot.role != "output"
    if is_entering:
        visit.received.setdefault(current_pass, (spot.role, found))
        return array

    if current_pass in visit.received:
        role, received = visit.received[current_pass]
        reason = f"The layer was given {received}. {_ORIGINS[role]}"
    elif spot.derivative:
        reason = (
            "This layer made it from finite values. Look for a square root, a norm or a power at 0, also in the "
            "unused branch of a `where`."
        )
    else:
        reason = (
            "This layer made it from finite values. Look for an overflow, a division by 0, or the logarithm or square "
            "root of a negative number."
        )
    error = DivergenceError(f"{visit.subject} expects to give finite values, but got {found}. {reason}")
    error.path = visit.path
    vars(error)["_located"] = True  # so that the enclosing layers do not replace the path
    raise error


def _jvp(primals: Any, tangents: Any, *, spot: _Spot) -> tuple[Any, Any]:
    return _probe.bind(*primals, spot=spot), _probe.bind(*tangents, spot=spot._replace(derivative=True))


def _transpose(cotangent: Any, _: Any, *, spot: _Spot) -> list[Any]:
    if isinstance(cotangent, ad.Zero):
        return [cotangent]
    return [_probe.bind(cotangent, spot=spot._replace(derivative=True, backward=not spot.backward))]


def _lower(_: Any, array: Any, *, spot: _Spot) -> list[Any]:
    warn(
        "lux.debug cannot check compiled code, such as that of jax.jit, lux.apply, lux.fit or a scan around the "
        "model. Call the model directly, or run that code within `with jax.disable_jit():`."
    )
    return [array]


_probe = Primitive("luxpy_probe")
_probe.def_impl(_look)
_probe.def_abstract_eval(lambda array, *, spot: array)
ad.primitive_jvps[_probe] = _jvp
ad.primitive_transposes[_probe] = _transpose
batching.defvectorized(_probe)
mlir.register_lowering(_probe, _lower)
