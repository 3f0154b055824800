"""One step of an optimizer. `run` has its stages in order: gather, validate, plan and run."""
