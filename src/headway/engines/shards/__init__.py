"""All that is known of DTensors. Engines see only this rank's shards, as plain tensors.

`wrappers` goes between a DTensor and its shard, `layout` tells how one is spread over the ranks,
and `collectives` works across them. `torch.distributed.tensor` is slow to import, so it is
reached only once a DTensor shows that it has been.
"""
