"""An optimizer's state tensors: making them, and replacing those that no longer fit."""
