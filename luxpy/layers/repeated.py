"""One layer applied many times."""

from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp

from luxpy.core.checks.settings import check_flag, check_size
from luxpy.core.display import label
from luxpy.core.edits import changes, with_changes
from luxpy.core.errors import StructureError
from luxpy.core.trees import Tree, structure_of
from luxpy.core.value import checked
from luxpy.core.wrapper import Wrapper
from luxpy.layers.basic import Child, as_layer
from luxpy.layers.cells import is_cell


class RepeatedLayer(Wrapper):
    """Applies a layer `repeats` times with the same params, each time to the output before.

    Once a repeat keeps its input's shapes and dtypes, the rest run as one `lax.scan`, so compile time does not grow
    with `repeats`.

    Args:
        layer: A layer or a bare function.
        repeats: At least 1.
        input_injection: Give each repeat `(y, x)`, the output before it and the first input, starting from `(x, x)`.

    Params and state: the layer's own. The state passes from each repeat to the next.

    Examples:
        >>> model = lux.RepeatedLayer(lambda x: 2 * x, 10)
        >>> model(jnp.ones(1), *lux.setup(0, model))[0].tolist()
        [1024.0]
    """

    layer: Child = checked(as_layer)
    repeats: int = checked(check_size)
    _: KW_ONLY
    input_injection: bool = checked(check_flag, default=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if is_cell(self.layer):
            raise StructureError(
                f"expects a layer that can take its own output, but got the cell {label(self.layer)}, which gives "
                "(y, carry). Run a cell with Recurrence."
            )

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
        def repeat(loop: tuple[Any, Tree], _: None = None) -> tuple[tuple[Any, Tree], None]:
            y, changed = loop
            y, new_state = self.layer((y, x) if self.input_injection else y, params, with_changes(state, changed))
            return (y, changes(new_state, state)), None

        loop = x, changes(state, state)
        for left in reversed(range(self.repeats)):
            before, (loop, _) = loop[0], repeat(loop)
            if left > 1 and _types(loop[0]) == _types(before):
                loop, _ = jax.lax.scan(repeat, loop, length=left)
                break
        return loop[0], with_changes(state, loop[1])

    def lux_sample_axes(self, x: Any) -> list[Tree]:
        return [0] if self.input_injection else self.layer.lux_sample_axes(x)[:1]


def _types(tree: Tree) -> tuple[Any, ...]:
    return structure_of(tree), [(jnp.shape(leaf), jnp.result_type(leaf)) for leaf in jax.tree.leaves(tree)]
