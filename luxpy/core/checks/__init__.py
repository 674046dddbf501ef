"""Checks of settings, inputs and trees. Each raises an error that names the cause and the fix. Private."""
