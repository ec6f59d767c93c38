"""The stages of training: their configs, tasks, agents and records."""
