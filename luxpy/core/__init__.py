"""The layer contract and its support code. This package is private: import the public names from `luxpy`."""
