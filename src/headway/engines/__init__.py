"""Engines run any traced rule over many tensors. Each package imports only those below it.

dispatch           validates a step's batches, and plans a job for each engine
state, matrices    create and repair state; run the rules that orthogonalize
fused, portable    the engines themselves
tensors            what they all know of a tensor: batches, dtypes, memory and checks
shards             DTensors
"""
