"""What all configs share: fields, overrides, PPO's settings and their checks."""
