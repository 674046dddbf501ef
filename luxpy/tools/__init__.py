"""Functions that run, inspect or change a whole model. This package is private: import its names from `luxpy`."""
