"""The fused GPU engine: a few launches for any number of tensors, none of which is waited for.

`kernels` is what they do for any rule, and `source` writes a rule's part. `launch` runs them on
rows that are alike, and `job` sorts the rows into those sets.
"""
