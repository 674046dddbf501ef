"""Optimisers for a function of the params alone. This package is private: import the public names from `luxpy`."""
