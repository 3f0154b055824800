"""The maths: small functions that import no framework, traced into programs that engines run."""
