"""Private checks of settings, inputs, params and state. Each error states what was expected and how to fix it."""
