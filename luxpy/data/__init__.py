"""Training data: each kind of data, and the protocol through which `fit` reads it. This package is private."""
