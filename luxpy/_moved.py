"""Keeps old pickles opening.

A pickle names each class and function by the module that defined it. So a module that once defined something that a
user can hold stays importable, and hands out what has moved.
"""

import functools
import importlib
import sys
import types

_MOVED = {
    "core.devices": "tools.devices",
    "core.inputs": "core.samples",
    "core.jacobian": "autodiff.jacobian",
    "core.model": "tools.predict",
    "core.summary": "tools.summary",
    "kernels.activations": "activations",
    "kernels.attention": "kernels.public",
    "kernels.conv": "kernels.public",
    "kernels.fused": "kernels.public",
    "kernels.masks": "kernels.public",
    "kernels.normalization": "kernels.public",
    "layers.debug": "tools.debug",
    "layers.surgery": "tools.surgery",
    "operators.derivatives": "autodiff.derivatives",
    "training.checkpoint.files": "checkpoint.files",
    "training.losses.base": "losses.base",
    "training.losses.classification": "losses.classification",
    "training.losses.regression": "losses.regression",
}


def keep_old_modules() -> None:
    """Let each old module look in its new one for the names that it lacks. Call it after luxpy's own imports."""
    for old, new in _MOVED.items():
        module = sys.modules.setdefault(f"luxpy.{old}", types.ModuleType(f"luxpy.{old}"))
        vars(module)["__getattr__"] = functools.partial(getattr, importlib.import_module(f"luxpy.{new}"))
