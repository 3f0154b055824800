"""Engines run any traced rule over many tensors. `planning` decides which one takes each."""
