"""What every engine offers."""

from typing import Protocol

from headway.engines.tensors.norms import Squares


class Job(Protocol):
    """Some rows, checked and ready to run on one engine. Nothing changes before `run`."""

    def measure(self, squares: Squares) -> None:
        """Add each row's squared norms to the table."""

    def run(self, squares: Squares | None) -> None:
        """Update the rows and count the step, with pooled norms or else with their own."""
