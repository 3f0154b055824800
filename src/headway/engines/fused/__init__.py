"""The fused engines, and what they share: a step's tensors as a table of flat arrays.

No address is kept from one step to the next. Each step, `survey` reads every tensor's address and
layout afresh into a `table`. `copying` serves the rows that it declines through well-formed copies.
"""
