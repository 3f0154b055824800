import pytest
import torch
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("helpers")
from helpers import Subject  # noqa: E402

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")

# Add a line here, and a transcription to papers.py, to put a new rule through the whole suite.
OPTIMIZERS = {
    "adamt": ("AdamT", {"lr": 0.01, "weight_decay": 0.1}),
    "adamwt": ("AdamWT", {"lr": 0.01, "amsgrad": True}),
    "acutum": ("Acutum", {}),
    "acutum-global": ("Acutum", {"norm": "global", "weight_decay": 0.1, "momentum_decay": 0.99}),
    "rmspropt": ("RMSpropT", {"lr": 1e-3, "momentum": 0.5, "centered": True}),
    "adamaxt": ("AdamaxT", {}),
    "adadeltat": ("AdadeltaT", {"weight_decay": 0.1}),
    "padam": ("Padam", {}),
    "adabound": ("AdaBound", {"gamma": 0.5, "final_ratio": 10}),
}


@pytest.fixture(params=["numba", "torch"])
def engine(request):
    return request.param


@pytest.fixture(params=OPTIMIZERS)
def make(request, engine):
    return Subject(*OPTIMIZERS[request.param], engine)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
