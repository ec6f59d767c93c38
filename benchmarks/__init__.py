"""A package in its own right, so that an installed one of this name cannot hide it."""
