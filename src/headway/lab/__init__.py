"""Comparisons, benchmarks and the command line. Needs the `lab` extra."""
