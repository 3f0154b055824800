"""The two papers' experiments, declared as data on top of `compare`."""
