"""What every engine knows of tensors: batches, dtypes, memory, checks, chunks and norms."""
