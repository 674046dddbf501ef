"""Reading the traced program of a vector field: its switches, its roots and the size of its rounding errors."""
