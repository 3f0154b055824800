"""Triton's real compiler and launcher, for an absent GPU, and the self-check before them."""

import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import cache, wraps
from unittest.mock import patch

import absent_gpu
import pytest
import torch
from helpers import (
    OPTIMIZERS,
    Subject,
    assert_follows,
    assert_same,
    parameters,
    snapshot,
    train,
    twins,
)

import headway
from headway.engines.dispatch import trust
from headway.engines.fused.triton import launch, operations
from headway.engines.fused.triton.source import Source

pytestmark = pytest.mark.slow

# The dtypes of the parameter, the gradient and the state. Complex ones use the real kernels.
FORMATS = {
    "float32": (torch.float32, torch.float32, None),
    "float64": (torch.float64, torch.float64, None),
    "bfloat16": (torch.bfloat16, torch.bfloat16, None),
    "float16": (torch.float16, torch.float32, None),
    "bfloat16 state": (torch.float32, torch.float32, torch.bfloat16),
    "int8 state": (torch.float32, torch.float32, torch.int8),
}


@cache
def _process():
    compile_instead = "import os; del os.environ['TRITON_INTERPRET']", {}
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), exec, compile_instead)


def _call(name, arguments):
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        try:
            globals()[name].__wrapped__(**arguments)
        except pytest.fail.Exception as failure:  # which cannot be pickled
            raise AssertionError(str(failure)) from None


def compiling(test):
    """Runs a test in a process where Triton compiles, since this one interprets."""

    @wraps(test)
    def elsewhere(**arguments):
        _process().submit(_call, test.__name__, arguments).result()

    return elsewhere


@contextmanager
def planted(right, wrong):
    """A fault in the text of every kernel that has `right` in it."""
    text = Source.text
    with patch.object(Source, "text", lambda *args: text(*args).replace(right, wrong)):
        yield


@pytest.fixture
def labels(request, subject, target):
    """Formats are rewrites that all rules share, so only --long compiles every pair."""
    if request.config.getoption("long") or (subject, target) == ("adamt", "sm_90"):
        return list(FORMATS)
    return ["float32", *["bfloat16", "int8 state"] * (subject == "adamt")]


@pytest.mark.parametrize(
    ("subject", "target"),
    [*((x, "sm_90") for x in OPTIMIZERS), *(("adamt", x) for x in ("sm_75", "sm_120", "gfx942"))],
)
@compiling
def test_kernels_compile_to_vectors_in_few_registers_with_no_stray_float64(subject, target, labels):
    absent_gpu.install(target).executes = False
    make = Subject(*OPTIMIZERS[subject], "auto")
    for label in labels:
        dtype, grad_dtype, state_dtype = FORMATS[label]
        if state_dtype == torch.int8 and not getattr(headway, make.name).rule.ratios:
            continue
        (param,) = parameters([(4, 4)], dtype)
        param.grad_dtype = grad_dtype
        param.grad = torch.ones(4, 4, dtype=grad_dtype)
        extras = (
            {"max_grad_norm": 1.0, "projection": headway.Ball(1)} if label == "bfloat16" else {}
        )
        trust.PASSED.clear()
        with patch.object(trust, "find_fault", return_value=None):
            make([param], state_dtype=state_dtype, **extras).step()
        assert trust.PASSED
        for form in trust.PASSED:
            for name, kernel in launch.kernels_of(form).by_name.items():
                if name in ("measure", "update"):
                    _check_kernel(name, kernel, label, target)


def _check_kernel(name, kernel, label, target):
    counts, where = absent_gpu.instructions(kernel), (name, label)
    registers, spilled = absent_gpu.registers(kernel)
    vectors = (
        "ld.global.v4.b32",
        "ld.global.v2.b32",
        "ld.global.v2.b64",
        "_load_dwordx4",
        "buffer_load_dwordx2",
    )
    assert [x for x in counts if x.endswith(vectors)], where
    assert spilled <= (48 if name == "update" else 0), (*where, spilled)  # bytes
    if label == "float64" or target == "gfx942":
        return
    assert name != "update" or registers <= 64, (*where, registers)
    assert not [x for x in counts if "div.full" in x], where
    # Of the many elements that a thread measures, not one is widened.
    assert counts["cvt.f64.f32"] <= 12 if name == "measure" else "f64" not in " ".join(counts), (
        where
    )


@compiling
def test_auto_checks_each_form_once_and_then_steps_with_it():
    driver, make = absent_gpu.install(), Subject(*OPTIMIZERS["acutum"], "auto")
    params = parameters([(launch.BLOCK + 700,), (3,)])
    optimizer, paper, random = make(params), make.paper(params), torch.get_rng_state()
    train(optimizer, 1, paper=paper)
    assert driver.launched == ["measure", "total", "prepare", "update"] * 2
    assert_follows(train(optimizer, 1, 1, paper), paper)
    assert len(driver.launched) == 12
    assert [use.engine for use in optimizer.engines()] == ["triton"]
    assert_same(torch.get_rng_state(), random)


@pytest.mark.parametrize(
    ("right", "wrong", "reason"),
    [
        ("tl.store(p0, v", "tl.store(p0, 1.001 * v", "gets 'param' wrong"),
        (
            "sums, start, at, inside):",
            "sums, start, at, inside):\n    inside = None",
            "norms are wrong",
        ),
        (", inside)\n    return\n\n@kernel", ")\n    return\n\n@kernel", "outside of 'momentum"),
        ("sum_of_squares(", "1.0001 * sum_of_squares(", "norms are wrong"),
        ("tl.store(p1,", "tl.stow(p1,", "has no attribute 'stow'"),
    ],
    ids=["a wrong value", "reading past the end", "writing past it", "a wrong norm", "no compile"],
)
@compiling
def test_a_faulty_kernel_never_touches_a_users_tensor(right, wrong, reason):
    absent_gpu.install()
    params = parameters()
    # The first step of a warm-up, which shows nothing of the kernels.
    optimizer, portable = (
        headway.Acutum(params, 0.0),
        headway.Acutum(twins(params), 0.0, engine="torch"),
    )
    with planted(right, wrong), pytest.warns(RuntimeWarning, match=f"self-check.*{reason}"):
        train(optimizer, 1)
    train(portable, 1)
    for each in optimizer, portable:
        each.param_groups[0]["lr"] = 0.1
    assert_same(train(optimizer, 2), train(portable, 2))  # and with no second warning
    (use,) = optimizer.engines()
    assert use.engine == "torch"
    assert reason in use.reason


@compiling
def test_wrong_rounding_noise_is_a_fault():
    absent_gpu.install()
    optimizer = headway.Acutum(parameters(dtype=torch.bfloat16), engine="triton")
    with (
        planted("FIRST_ELEMENT) + start", "FIRST_ELEMENT)"),
        pytest.raises(RuntimeError, match="gets"),
    ):
        train(optimizer, 1)


@pytest.mark.parametrize("subject", ["acutum", "muont"])
@pytest.mark.parametrize("is_strided", [False, True])
@compiling
def test_a_failure_to_compile_the_second_dtype_leaves_the_first_as_it_was(subject, is_strided):
    absent_gpu.install().executes = False
    second = torch.ones(4, 6, dtype=torch.bfloat16)[:, :: 1 + is_strided].requires_grad_()
    optimizer = Subject(*OPTIMIZERS[subject], "triton")([*parameters(), second])
    before = snapshot(optimizer)
    with (
        patch.dict(operations.FORMATS, bfloat16=("tl.nothing", "{}", "{}")),
        patch.object(trust, "find_fault", lambda _, form: launch.kernels_of(form) and None),
        patch.object(launch.Launch, "_run", side_effect=AssertionError("it has begun")),
        pytest.raises(RuntimeError, match=r'engine="triton" cannot run this step.*nothing'),
    ):
        train(optimizer, 1)
    assert_same(snapshot(optimizer), before)


@compiling
def test_with_no_c_compiler_the_portable_engine_steps_in():
    driver, make = absent_gpu.install(), Subject("Acutum", {}, "auto")
    params = parameters()
    optimizer, paper = make(params, capturable=True), make.paper(params)
    missing = RuntimeError("Failed to find C compiler.")
    with (
        patch.object(driver, "launcher_cls", side_effect=missing),
        pytest.warns(RuntimeWarning, match="find C compiler"),
    ):
        assert_follows(train(optimizer, paper=paper), paper)


@compiling
def test_running_out_of_memory_is_not_held_against_the_kernels():
    absent_gpu.install()
    optimizer = headway.Acutum(parameters())
    with (
        patch.object(launch.Launch, "empty", side_effect=torch.OutOfMemoryError),
        pytest.raises(torch.OutOfMemoryError),
    ):
        train(optimizer, 1)
    assert [use.engine for use in optimizer.engines()] == ["triton"]


@compiling
def test_nothing_is_checked_inside_a_capture():
    driver = absent_gpu.install()
    with (
        patch.object(trust, "is_capturing", lambda: True),
        pytest.raises(RuntimeError, match="one ordinary step first"),
    ):
        train(headway.Acutum(parameters(), capturable=True), 1)
    assert not driver.launched


@compiling
def test_the_rounding_noise_may_overflow_in_debug_mode():
    absent_gpu.install().executes = False
    with (
        patch.object(trust, "find_fault", return_value=None),
        patch.object(launch.triton.knobs.runtime, "debug", True),
    ):
        train(headway.Acutum(parameters(dtype=torch.bfloat16)), 1)
    (form,) = trust.PASSED
    update = launch.kernels_of(form).by_name["update"]
    assert update.metadata.debug
    assert "assert" not in update.asm["ttir"]
