"""A native kernel as operations of JAX, under which every transform still works.

Three things are native: a call, a call that keeps what its backward pass needs, and that backward pass. Each operation
also has a formula in plain JAX, and hands over to it for everything else: forward mode, higher derivatives, `vmap`,
several devices and `export`. `jax.custom_vjp` could not do that, since it rules out forward mode.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from luxpy.kernels.native import library

Arrays: TypeAlias = Sequence[jax.Array]
Shapes: TypeAlias = list[tuple[int, ...]]
Moving: TypeAlias = tuple[int, ...]  # the places of the inputs that have a tangent


class Kernel(Protocol):
    """A function from arrays to arrays, in two forms. It must be hashable, and compare by value."""

    def plain(self, *inputs: jax.Array) -> Arrays:
        """Return the outputs, by the formula in JAX."""

    def output_shapes(self, inputs: Sequence[Any]) -> Shapes:
        """Return the shapes of the outputs, which are float32."""

    def kept_shapes(self, inputs: Sequence[Any]) -> Shapes:
        """Return the shapes of what the forward pass keeps. Given zeros for those, `backward` must do without them."""

    def forward(self, inputs: Arrays, *, keeps: bool) -> Arrays:
        """Return the outputs and, if `keeps`, then the kept arrays."""

    def backward(self, inputs: Arrays, kept: Arrays, cotangents: Arrays, moving: Moving) -> Arrays:
        """Return the gradients of the moving inputs."""


def can_be_native(*arrays: jax.Array) -> bool:
    """Tell whether the kernels are there, and these are float32 arrays of known, non-zero sizes that lie on no mesh."""
    types = list(map(jax.typeof, arrays))
    sizes_fit = all(isinstance(size, int) and 0 < size < 2**31 for typed in types for size in typed.shape)
    meshes = [jax.sharding.get_abstract_mesh(), *(typed.sharding.mesh for typed in types)]
    has_no_mesh = all(mesh.empty for mesh in meshes)
    return sizes_fit and has_no_mesh and all(typed.dtype == jnp.float32 for typed in types) and library.lanes() > 0


def call(kernel: Kernel, *inputs: jax.Array) -> Arrays:
    """Return a kernel's outputs. Other platforms than the CPU get the plain formula, with JAX's own derivatives."""

    def native(*inputs: jax.Array) -> Arrays:
        # `checkify` looks for NaN only after operations that it knows. XLA removes this product again.
        return [1 * output for output in _call.bind(*inputs, kernel=kernel)]

    return jax.lax.platform_dependent(*inputs, cpu=native, default=lambda *given: list(kernel.plain(*given)))


def _only(moving: Moving, f: Callable[..., Arrays], inputs: Arrays) -> tuple[Callable[..., Arrays], list[jax.Array]]:
    """Return `f` as a function of its moving inputs alone, and those inputs."""

    def of_moving(*moved: jax.Array) -> Arrays:
        return list(f(*(dict(enumerate(inputs)) | dict(zip(moving, moved, strict=True))).values()))

    return of_moving, [inputs[at] for at in moving]


def _moving(tangents: Sequence[Any]) -> tuple[Moving, list[jax.Array]]:
    """Return the places of the tangents that are not zero, and those tangents."""
    found = {at: t for at, t in enumerate(tangents) if not isinstance(t, ad.Zero) and t.dtype != jax.dtypes.float0}
    return tuple(found), list(found.values())


def _operation(
    name: str, shapes: Callable[..., Shapes], plain: Callable[..., Arrays], native: Callable[..., Arrays] | None
) -> Primitive:
    """Return an operation that runs as `native` on one CPU device, and is `plain` in every other respect."""

    def types(*inputs: Any, **params: Any) -> list[Any]:
        return [jax.core.ShapedArray(shape, jnp.float32) for shape in shapes(*inputs, **params)]

    def derivative(primals: Arrays, tangents: Sequence[Any], **params: Any) -> Any:
        moving, tangents = _moving(tangents)
        return jax.jvp(*_only(moving, functools.partial(plain, **params), primals), tangents)

    def batched(inputs: Arrays, axes: Sequence[int | None], **params: Any) -> tuple[Arrays, list[int]]:
        outputs = jax.vmap(functools.partial(plain, **params), tuple(axes))(*inputs)
        return outputs, [0] * len(outputs)

    def lowered(context: Any, *inputs: Any, **params: Any) -> Any:
        module = context.module_context
        is_one_device = getattr(module.axis_context, "num_devices", None) == 1
        is_native = list(module.platforms) == ["cpu"] and is_one_device and not module.lowering_parameters.for_export
        form = native if native and is_native else plain
        return mlir.lower_fun(functools.partial(form, **params), multiple_results=True)(context, *inputs)

    operation = Primitive(f"luxpy_{name}")
    operation.multiple_results = True
    operation.def_impl(plain)
    operation.def_abstract_eval(types)
    ad.primitive_jvps[operation] = derivative
    batching.primitive_batchers[operation] = batched
    mlir.register_lowering(operation, lowered)
    return operation


def _plain_forward(*inputs: jax.Array, kernel: Kernel) -> Arrays:
    return [*kernel.plain(*inputs), *(jnp.zeros(shape, jnp.float32) for shape in kernel.kept_shapes(inputs))]


# The two linear operations take `count` inputs, then the kept arrays, and then the tangents or cotangents.


def _split(arrays: Sequence[Any], kernel: Kernel, count: int) -> tuple[Arrays, Arrays, Sequence[Any]]:
    end = count + len(kernel.kept_shapes(arrays[:count]))
    return arrays[:count], arrays[count:end], arrays[end:]


def _plain_tangents(*arrays: jax.Array, kernel: Kernel, count: int, moving: Moving) -> Arrays:
    inputs, _, tangents = _split(arrays, kernel, count)
    return jax.jvp(*_only(moving, kernel.plain, inputs), list(tangents))[1]


def _plain_backward(*arrays: jax.Array, kernel: Kernel, count: int, moving: Moving) -> Arrays:
    inputs, _, cotangents = _split(arrays, kernel, count)
    f, moved = _only(moving, kernel.plain, inputs)
    return list(jax.vjp(f, *moved)[1](list(cotangents)))


def _native_backward(*arrays: jax.Array, kernel: Kernel, count: int, moving: Moving) -> Arrays:
    return kernel.backward(*_split(arrays, kernel, count), moving)


_call = _operation(
    "call",
    shapes=lambda *inputs, kernel: kernel.output_shapes(inputs),
    plain=lambda *inputs, kernel: list(kernel.plain(*inputs)),
    native=lambda *inputs, kernel: kernel.forward(inputs, keeps=False),
)
_forward = _operation(
    "forward",
    shapes=lambda *inputs, kernel: kernel.output_shapes(inputs) + kernel.kept_shapes(inputs),
    plain=_plain_forward,
    native=lambda *inputs, kernel: kernel.forward(inputs, keeps=True),
)
_tangents = _operation(
    "tangents",
    shapes=lambda *arrays, kernel, count, moving: kernel.output_shapes(arrays[:count]),
    plain=_plain_tangents,
    native=None,
)
_backward = _operation(
    "backward",
    shapes=lambda *arrays, kernel, count, moving: [arrays[at].shape for at in moving],
    plain=_plain_backward,
    native=_native_backward,
)


def _call_derivative(inputs: Arrays, tangents: Sequence[Any], *, kernel: Kernel) -> tuple[Arrays, Arrays]:
    """For a gradient, JAX runs `_forward` and transposes `_tangents`. Only in forward mode does it run the latter."""
    moving, tangents = _moving(tangents)
    results = _forward.bind(*inputs, kernel=kernel)
    end = len(results) - len(kernel.kept_shapes(inputs))
    linear = _tangents.bind(*inputs, *results[end:], *tangents, kernel=kernel, count=len(inputs), moving=moving)
    return results[:end], linear


def _transposed_by(other: Primitive) -> Callable[..., list[Any]]:
    def transposed(cotangents: Sequence[Any], *arrays: Any, kernel: Kernel, count: int, moving: Moving) -> list[Any]:
        inputs, kept, linear = _split(arrays, kernel, count)
        given = *inputs, *kept, *map(ad.instantiate_zeros, cotangents)
        results = zip(other.bind(*given, kernel=kernel, count=count, moving=moving), linear, strict=True)
        wanted = [result if ad.is_undefined_primal(array) else None for result, array in results]
        return [None] * (len(inputs) + len(kept)) + wanted

    return transposed


def _call_transposed(cotangents: Sequence[Any], *inputs: Any, kernel: Kernel) -> list[Any]:
    """A convolution is linear in each input, so `jax.linear_transpose` and JAX's linear solvers may transpose it."""
    moving = tuple(at for at, given in enumerate(inputs) if ad.is_undefined_primal(given))
    f, unknown = _only(moving, kernel.plain, inputs)
    shapes = [jax.ShapeDtypeStruct(given.aval.shape, given.aval.dtype) for given in unknown]
    results = jax.linear_transpose(f, *shapes)(list(map(ad.instantiate_zeros, cotangents)))
    return [results[moving.index(at)] if at in moving else None for at in range(len(inputs))]


ad.primitive_transposes[_call] = _call_transposed
ad.primitive_jvps[_call] = _call_derivative
ad.primitive_transposes[_tangents] = _transposed_by(_backward)
ad.primitive_transposes[_backward] = _transposed_by(_tangents)
