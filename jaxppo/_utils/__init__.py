"""Files, messages and calls of users' functions. Env workers import these, so none imports JAX."""
