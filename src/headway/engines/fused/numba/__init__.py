"""The fused CPU engine: one vectorised pass over all tensors, on torch's own threads.

`launch` spreads the table's rows over the threads, and `kernel` generates the loop from the rule.
"""
