"""Saving and loading a pytree of arrays as one safetensors file. docs/checkpoints.md specifies the format."""

from luxpy.checkpoint.files import load, load_metadata, save

__all__ = ["load", "load_metadata", "save"]
