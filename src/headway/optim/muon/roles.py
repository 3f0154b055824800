"""Tells from a model's structure alone which parameters are the matrices of hidden layers.

Such a matrix multiplies a layer's input, and the model makes further use of the product. Whatever
does not show both gets Adam, which suits any parameter.
"""

from collections.abc import Iterator
from enum import Enum
from itertools import accumulate
from operator import or_
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

_LISTS = nn.ModuleList, nn.Sequential
_BAGS = nn.ParameterList, nn.ParameterDict
_MOST_FUSED = 3  # a layer's output can be cut into queries, keys and values
_NARROWEST = 8  # how many times narrower than its input a block's keys can be


class Role(Enum):
    """Each value is the reason that is shown."""

    HIDDEN = "a hidden layer's matrix"
    STACK = "a stack of hidden matrices"
    INCLUDED = "listed in include"
    VECTOR = "a vector, such as a gain or a bias"
    TABLE = "an embedding table"
    HEAD = "an output layer: no later layer reads it"
    DEPTHWISE = "a depthwise kernel, which mixes no channels"
    LOOSE = "not the weight of a layer that multiplies by it"
    EXCLUDED = "listed in exclude"

    @property
    def is_orthogonalized(self) -> bool:
        return self in (Role.HIDDEN, Role.STACK, Role.INCLUDED)


class _Layer(NamedTuple):
    """A matrix with the widths of its input and output, or a normalization with no matrix."""

    path: str
    matrix: Tensor | None
    reads: set[int]
    writes: set[int]
    is_kernel: bool = False


def roles_of(model: nn.Module) -> dict[Tensor, Role]:
    """It reads shapes alone, so the model can be sharded or on the meta device."""
    roles: dict[Tensor, Role] = {}
    layers: list[_Layer] = []
    for path, module, own in _owners(model):
        for name, param in own.items():
            role = _role_in(module, name, own)
            if role.is_orthogonalized:
                layers.append(_Layer(path, param, *_widths(module, param), is_convolution(module)))
            if param not in roles or role is Role.TABLE:  # a head can be tied to a table
                roles[param] = role
        if hasattr(module, "running_mean") or hasattr(module, "num_groups"):
            width = getattr(module, "num_features", getattr(module, "num_channels", 0))
            layers.append(_Layer(path, None, {width}, set()))

    for head in (*_unread(model, layers), *_declared_heads(model)):
        if roles.get(head) in (Role.HIDDEN, Role.STACK):
            roles[head] = Role.HEAD
    for param, role in roles.items():
        if (
            role is Role.HIDDEN
            and not is_lazy(param)
            and 1 in (len(param), param.shape[1:].numel())
        ):
            roles[param] = Role.VECTOR
    return {param: roles.get(param, Role.LOOSE) for param in model.parameters()}


def is_convolution(module: nn.Module) -> bool:
    return hasattr(module, "kernel_size")


def _owners(model: nn.Module) -> Iterator[tuple[str, nn.Module, dict[str, Tensor]]]:
    """Each module with its own parameters, among them those behind a parametrization."""
    for path, module in model.named_modules():
        if "parametrizations" not in path.split("."):
            own: dict[str, Tensor] = dict(module.named_parameters(recurse=False))
            for name, originals in getattr(module, "parametrizations", {}).items():
                found = originals.named_parameters(recurse=False)
                own |= {name + key.removeprefix("original"): x for key, x in found}
            yield path, module, own


def _role_in(module: nn.Module, name: str, own: dict[str, Tensor]) -> Role:
    """As far as its own module shows it."""
    param, is_weight = own[name], name.startswith("weight")
    if is_lazy(param):
        is_layer = isinstance(module, nn.Linear) or is_convolution(module)
        return Role.HIDDEN if is_weight and is_layer else Role.VECTOR
    if sum(size > 1 for size in param.shape) < 2 or hasattr(module, "normalized_shape"):
        is_layer = name == "weight" and isinstance(module, nn.Linear)
        return Role.HIDDEN if is_layer else Role.VECTOR  # one with a single output reads a width
    if hasattr(module, "num_embeddings"):
        return Role.TABLE
    if is_convolution(module) and is_weight and param.ndim > 2:
        is_depthwise = getattr(module, "groups", 1) > 1 and param.size(1) == 1
        return Role.DEPTHWISE if is_depthwise else Role.HIDDEN
    if isinstance(module, nn.Linear | nn.RNNBase | nn.RNNCellBase | nn.MultiheadAttention):
        return Role.HIDDEN if "weight" in name else Role.LOOSE

    # A layer of another kind holds no other layers, and has a weight or matrices in a chain.
    inner = (x for child in module.children() for x in child.parameters())
    has_parts = any(is_lazy(x) or x.ndim > 1 for x in inner)
    if has_parts or isinstance(module, _BAGS) or "bias" in name or param.ndim > 3:
        return Role.LOOSE
    others = (x for x in own.values() if x is not param and x.shape[:-2] == param.shape[:-2])
    is_chained = any(x.ndim > 1 and {*x.shape[-2:]} & {*param.shape[-2:]} for x in others)
    is_product = is_weight or (is_chained and _is_closed_chain(own))
    if not is_product or 1 in param.shape:
        return Role.LOOSE
    return Role.HIDDEN if param.ndim == 2 else Role.STACK


def _is_closed_chain(own: dict[str, Tensor]) -> bool:
    """Whether one matrix widens what another narrows. Tables that share a width do not."""
    shapes = [x.shape[-2:] for key, x in own.items() if x.ndim > 1 and "bias" not in key]
    return any(
        (a[0] == b[1] and a[1] % b[0] == 0) or (a[1] == b[0] and a[0] % b[1] == 0)
        for index, a in enumerate(shapes)
        for b in shapes[:index] + shapes[index + 1 :]
    )


def _widths(module: Any, matrix: Tensor) -> tuple[set[int], set[int]]:
    """What it reads and what it writes. A layer of an unknown kind could lie either way round."""
    if is_lazy(matrix):  # whose input is not known yet
        return {0}, {getattr(module, "out_features", None) or module.out_channels}
    if is_convolution(module):
        reads = getattr(module, "in_channels", matrix.size(1))
        return {reads}, {getattr(module, "out_channels", matrix.size(0))}
    if isinstance(module, nn.RNNBase | nn.RNNCellBase):
        return {matrix.size(1)}, {module.hidden_size, 2 * module.hidden_size}
    if isinstance(module, nn.Linear | nn.MultiheadAttention):
        return {matrix.size(1)}, {matrix.size(0)}
    return {*matrix.shape[-2:]}, {*matrix.shape[-2:]}


def _unread(model: nn.Module, layers: list[_Layer]) -> Iterator[Tensor]:
    """The matrices that feed no later layer, and are in no block that feeds itself."""
    products = [layer for layer in layers if layer.matrix is not None]
    in_blocks = {id(layer) for layer in _in_blocks(model, products)}
    read_later: set[int] = set()
    everything, following = {width for layer in layers for width in layer.reads}, None
    for layer in reversed(layers):
        is_read = layer.writes & read_later or (following and _fits(layer, following, everything))
        if layer.matrix is not None:
            if not (is_read or id(layer) in in_blocks):
                yield layer.matrix
            following = layer
        read_later |= layer.reads


def _fits(layer: _Layer, following: _Layer, others: set[int]) -> bool:
    """Whether the next layer reads its output flattened, joined to another, or cut up evenly."""
    return any(
        reads == 0
        or (layer.is_kernel and not following.is_kernel and reads % writes == 0)
        or (layer.is_kernel and reads - writes in others)
        or (writes % reads == 0 and writes // reads <= _MOST_FUSED)
        for writes in layer.writes
        for reads in following.reads
        if writes
    )


def _in_blocks(model: nn.Module, layers: list[_Layer]) -> Iterator[_Layer]:
    """Those in a part of the model, such as attention, that returns to a width that it reads.

    A part that holds a list of blocks is a network itself, and may well have a head.
    """
    inside: dict[str, list[_Layer]] = {}
    for layer in layers:
        for path in accumulate(layer.path.split("."), "{}.{}".format):
            inside.setdefault(path, []).append(layer)
    networks: set[str] = set()
    for path, held in reversed(inside.items()):  # so parts come before their whole
        parent = path.rpartition(".")[0]
        if path in networks:
            networks.add(parent)
        elif 1 < len(held) < len(layers):
            reads = list(accumulate((layer.reads for layer in held), or_))
            is_closed = bool(held[-1].writes & reads[-1])
            narrows_back = any(
                (x.writes - x.reads) & y for x, y in zip(held[1:], reads, strict=False)
            )
            if isinstance(model.get_submodule(parent), _LISTS) and (is_closed or narrows_back):
                networks.add(parent)
                yield from held
            elif is_closed:  # but a lone part could be a decoder that declares its head first
                yield from (
                    x
                    for x in held
                    if x.writes & reads[-1] or min(x.writes) * _NARROWEST >= min(x.reads)
                )


def _declared_heads(model: nn.Module) -> Iterator[Tensor]:
    """A Transformers model names its language head, which may be as wide as a hidden layer."""
    for module in model.modules():
        head: object = getattr(module, "get_output_embeddings", tuple)()
        if isinstance(head, nn.Module):
            yield from head.parameters()
