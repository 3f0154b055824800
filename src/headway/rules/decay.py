"""Weight decay as part of the objective."""

from headway.rules.trace.symbols import Value


def add_decay(grad: Value, param: Value, weight_decay: Value | None) -> Value:
    """The gradient with an L2 penalty's added. None stands for no decay, and costs nothing."""
    return grad if weight_decay is None else grad + weight_decay * param
