"""Takes batches through `validation` and `planning`, with the engine that `choice` gives each."""
