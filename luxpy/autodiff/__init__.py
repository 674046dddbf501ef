"""Derivatives by coordinates, and the check for mixed points. Private: import the public names from `luxpy`."""
