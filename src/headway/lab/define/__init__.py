"""What a user describes: a workload, its batches, and contenders with their search spaces."""
