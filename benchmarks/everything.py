"""Times each thing that users call beside its nearest peer, on shapes that nothing was tuned to.

`python benchmarks/everything.py [WORD]` runs the rows whose label has that word. The rows with
HeavyBall and pytorch-optimizer as the peer appear if those are installed.
"""

import io
import sys
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import torch
from torch import optim

import headway
from headway import Acutum, AdamWT
from headway.lab.bench.timing import race


def tensors(shapes, dtype=torch.float32, arrange=lambda x: x, arrange_grad=None):
    def build():
        params = [arrange(torch.randn(x, dtype=dtype)).requires_grad_() for x in shapes]
        for param in params:
            param.grad = (arrange_grad or (lambda x: x))(torch.randn_like(param))
        return params

    return build


def in_groups(rates):
    """500 groups of one tensor, which take turns among this many learning rates."""
    build = tensors([(37, 5)] * 500)
    return lambda: [{"params": [x], "lr": 1e-3 / (1 + i % rates)} for i, x in enumerate(build())]


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


MIXED = [(331, 977), (977,), (61, 43, 3, 3), (61,)] * 24  # 8.4 M parameters
KERNELS = [(61, 43, 3, 3)] * 96
USUAL, MANY = tensors(MIXED), tensors([(37,)] * 10_000)
ADAMW, SGD = partial(optim.AdamW, fused=True), partial(optim.SGD, momentum=0.9, fused=True)
FOREACH = partial(optim.AdamW, foreach=True)


def projected(project):
    def build(params):
        optimizer = ADAMW(params)
        optimizer.register_step_post_hook(torch.no_grad()(lambda *_: project(params)))
        return optimizer

    return build


def onto_box(params):
    torch._foreach_clamp_min_(params, -9.0)
    torch._foreach_clamp_max_(params, 9.0)


def onto_balls(params):
    norms = torch.stack(torch._foreach_norm(params))
    torch._foreach_mul_(params, (1e3 / norms).clamp_max(1).unbind())


def step(kind, params):
    (optimizer := kind(params)).step()
    return optimizer.step


def construct(kind, params):
    return lambda: kind(params)


def first_step(kind, params):
    return lambda: kind(params).step()


def aged(params):
    """An optimizer that has taken 100,000 steps."""
    optimizer = AdamWT(params)
    for _ in range(100_000):
        optimizer.step()
    return optimizer


def zero_grad(kind, params):
    return partial(kind(params).zero_grad, set_to_none=False)


def save(kind, params):
    (optimizer := kind(params)).step()
    return lambda: torch.save(optimizer.state_dict(), io.BytesIO())


def load(kind, params):
    """From a file, since torch's own optimizers keep the very tensors that they are given."""
    (optimizer := kind(params)).step()
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    return lambda: optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))


def both(label, **settings):
    return f"{label} / fused", partial(AdamWT, **settings), partial(ADAMW, **settings), USUAL, step


def rows():
    yield both("AdamWT")
    yield both("amsgrad", amsgrad=True)
    yield both("maximize", maximize=True)
    yield both("tensor lr", lr=torch.tensor(1e-3))
    yield "trend=False / fused", partial(AdamWT, trend=False), ADAMW, USUAL, step
    for projection, by_hand in (headway.Box(-9, 9), onto_box), (headway.Ball(1e3), onto_balls):
        label = f"{type(projection).__name__} / fused, then foreach"
        yield label, partial(AdamWT, projection=projection), projected(by_hand), USUAL, step
    for dtype in torch.float64, torch.bfloat16, torch.float16:
        yield f"{dtype} / fused", AdamWT, ADAMW, tensors(MIXED, dtype), step
    yield "complex64 / foreach", AdamWT, FOREACH, tensors(MIXED, torch.complex64), step
    yield "channels_last / fused", AdamWT, ADAMW, tensors(KERNELS, arrange=channels_last), step
    odd = tensors(KERNELS, arrange_grad=channels_last)
    yield "gradients in another layout / foreach", AdamWT, FOREACH, odd, step
    strided = tensors([(977, 62)] * 48, arrange=lambda x: x[:, ::2])
    yield "strided parameters / foreach", AdamWT, FOREACH, strided, step
    yield "portable / foreach", partial(AdamWT, engine="torch"), FOREACH, USUAL, step
    for name in "RMSprop", "Adamax", "Adadelta":
        peer = partial(getattr(optim, name), foreach=True)
        yield f"{name}T / foreach", getattr(headway, f"{name}T"), peer, USUAL, step
    yield "Acutum / fused SGD", Acutum, SGD, USUAL, step

    yield "10,000 tensors / fused", AdamWT, ADAMW, MANY, step
    yield "10,000 tensors, Acutum / fused SGD", Acutum, SGD, MANY, step
    for rates in 3, 500:
        yield f"500 groups, {rates} rates / fused", AdamWT, ADAMW, in_groups(rates), step
    yield "after 100,000 steps / new", aged, AdamWT, tensors([(37, 5)] * 8), step
    for action in construct, first_step, zero_grad, save, load:
        yield f"{action.__name__} / fused", AdamWT, ADAMW, USUAL, action
        yield f"{action.__name__}, 10,000 tensors / fused", AdamWT, ADAMW, MANY, action

    if find_spec("pytorch_optimizer"):
        others = import_module("pytorch_optimizer")
        yield "Padam / pytorch-optimizer", headway.Padam, others.PAdam, USUAL, step
        yield "AdaBound / pytorch-optimizer", headway.AdaBound, others.AdaBound, USUAL, step
    if find_spec("heavyball"):
        same = tensors([(331, 977)] * 24)  # it compiles for each shape
        yield "AdamWT / HeavyBall", AdamWT, import_module("heavyball").AdamW, same, step


def keeping_grads(params):
    """HeavyBall takes the gradients away."""
    grads = {param: param.grad for param in params if isinstance(param, torch.Tensor)}
    return lambda: [setattr(param, "grad", x) for param, x in grads.items() if param.grad is None]


def main(word=""):
    print("| Ours / peer | ms | Peer's ms | Ratio |\n|---|--:|--:|--:|")
    for label, *kinds, build, action in rows():
        if word in label:
            sets = build(), build()
            restore = keeping_grads([*sets[0], *sets[1]])
            actions = dict(enumerate(map(action, kinds, sets)))
            ours, peer = race(actions, rounds=7, prepare=restore, turn=0.03).values()
            label = label.replace("torch.", "")
            print(
                f"| {label} | {ours * 1e3:.3g} | {peer * 1e3:.3g} | {ours / peer:.2f} |", flush=True
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
