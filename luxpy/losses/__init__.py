"""The loss functions. `base` has the checks, masks and reductions that they share."""
