"""What the fused engines share: a step's tensors as a table of flat arrays.

No address is kept from one step to the next. Each step, `survey` reads every tensor's address and
layout afresh, and `job` holds the table. `copying` serves the rows that it declines through
well-formed copies.
"""
