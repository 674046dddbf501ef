"""The losses: what they share, and their formulas."""
