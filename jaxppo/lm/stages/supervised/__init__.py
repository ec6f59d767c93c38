"""The stages that learn from a data set: fine-tuning, reward models and DPO."""
