"""A run's folder, its checkpoints, and what a resume compares."""
