import os
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("helpers")
from helpers import OPTIMIZERS, Subject  # noqa: E402

from headway.engines.dispatch import choice  # noqa: E402

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")

# Under --quick and in Triton's slow interpreter, these stand for the other optimizers.
SAMPLE = "adamwt", "acutum"


def pytest_addoption(parser):
    parser.addoption(
        "--gpu", action="store_true", help="put the tensors on a GPU, and test its engines alone"
    )
    parser.addoption(
        "--long", action="store_true", help="cut nothing short for Triton's interpreter"
    )
    parser.addoption(
        "--quick",
        action="store_true",
        help="leave out Triton, slow or complex cases, and most rules",
    )


def pytest_configure(config):
    if hasattr(config, "workerinput"):  # threads that spin would slow the other workers down
        torch.set_num_threads(1)
        os.environ["OMP_NUM_THREADS"] = "1"
    if not config.getoption("gpu"):
        os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
        from triton.runtime.interpreter import interpreter_builder as builder

        builder.options = replace(builder.options, sanitize_overflow=False)  # which does nothing
        if not config.getoption("long"):  # it takes the interpreter a second for each form
            choice.load("triton").needs_self_check = False
    elif not torch.cuda.is_available():
        raise pytest.UsageError("--gpu needs a CUDA device, and torch finds none")


def pytest_generate_tests(metafunc):
    if "engine" in metafunc.fixturenames:
        on_gpu = metafunc.config.getoption("gpu")
        is_for_cpu, is_long = map(metafunc.definition.get_closest_marker, ("cpu", "long"))
        has_triton = not is_for_cpu and (on_gpu or not is_long or metafunc.config.getoption("long"))
        engines = ["numba"] * (not on_gpu) + ["torch"] + ["triton"] * has_triton
        metafunc.parametrize("engine", engines)


def pytest_collection_modifyitems(config, items):
    def belongs(item):
        is_for_gpu, is_for_cpu = map(item.get_closest_marker, ("gpu", "cpu"))
        if config.getoption("gpu"):
            is_shared = "engine" in item.fixturenames and not item.get_closest_marker("host")
            return is_for_gpu or (is_shared and not is_for_cpu)
        case = item.callspec.params if hasattr(item, "callspec") else {}
        if config.getoption("quick"):
            is_slow = item.get_closest_marker("slow") or case.get("engine") == "triton"
            is_slow = is_slow or getattr(case.get("dtype"), "is_complex", False) is True
            return not (is_for_gpu or is_slow) and case.get("make", "adamwt") in SAMPLE
        if case.get("engine") == "triton" and not config.getoption("long"):
            return not is_for_gpu and case.get("make", "adamwt") in SAMPLE
        return not is_for_gpu

    config.hook.pytest_deselected(items=[item for item in items if not belongs(item)])
    items[:] = filter(belongs, items)


@pytest.fixture(autouse=True)
def default_device(request):
    with torch.device("cuda") if request.config.getoption("gpu") else nullcontext():
        yield


@pytest.fixture
def steps_for(request, engine):
    """The length of a run, which is cut for Triton's interpreter: a step takes it 25 ms."""
    in_full = engine != "triton" or any(map(request.config.getoption, ("gpu", "long")))
    return lambda steps: steps if in_full else 6


@pytest.fixture(params=OPTIMIZERS)
def make(request, engine):
    return Subject(*OPTIMIZERS[request.param], engine)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
