"""Compile luxpy's programs for an H100 with no GPU at hand, and hold their counts to the targets in docs/gpu.md."""
