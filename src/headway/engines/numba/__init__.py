"""The fused CPU engine: one vectorised pass over all tensors, on torch's own threads.

No address is kept from one step to the next. Each step, `survey` reads every tensor's address
and layout afresh, `launch` spreads the rows that passed over the threads, and `kernel` holds the
loop that is generated from the rule. `staging` serves the other rows through well-formed copies.
"""
