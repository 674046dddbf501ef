"""Neural operators and their batches. This package is private. Import the public names from `luxpy`."""
