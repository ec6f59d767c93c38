"""All tuning for a kind of device. No result depends on it beyond rounding."""
