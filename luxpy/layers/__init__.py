"""The built-in layers, with one file per family. This package is private: import the public names from `luxpy`."""
