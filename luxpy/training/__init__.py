"""Training with optax optimizers. This package is private: import the public names from `luxpy`."""
