"""Trees of arrays in one safetensors file. docs/checkpoints.md gives the format."""

from luxpy.checkpoint.files import load, load_metadata, save

__all__ = ["load", "load_metadata", "save"]
