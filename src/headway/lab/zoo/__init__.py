"""What comes with headway to train: data sets, models and built-in workloads."""
