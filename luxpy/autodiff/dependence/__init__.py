"""The analysis that tells from a traced program whether its samples are independent.

Every tool that treats samples separately asks here. No input is tried: the analysis reads the program, and evaluates
only its constants. It may report a dependence that does not exist, but it never misses one.

The modules share these terms:

- A *point* is one sample: a position on the leading axes of an input. A program *mixes* points if the output at one
  point depends on another point.
- The *owner* of an array's entry is the point that the entry depends on (`owners.py`).
- The *lineage* of a value holds its owners and the values that it was computed from (`lineage.py`).
- An *outline* is a trace that is only analysed and never run. In it, a few operations stand in for a solver or for a
  layer that declares its samples independent (`outline.py`).
"""
