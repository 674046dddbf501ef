"""Compile luxpy's programs for an H100, print their counts, and fail if a target is missed. Run `make gpu-compile`."""

import argparse
import sys

import jax

from gpu_compile.tables import TABLES


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    names = parser.parse_args().tables
    print(f"# Compiled for an H100 by JAX {jax.__version__}. Nothing ran on one: these are counts, not times.")
    misses = [miss for name in names for miss in TABLES[name]()]
    if misses:
        sys.exit("\n".join(["\nTargets that are missed:", *misses]))
    print("\nEvery target is met, apart from any that a table marks as a known miss.")


main()
