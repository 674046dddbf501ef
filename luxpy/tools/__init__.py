"""What is done to a model. Private: import the public names from `luxpy`."""
