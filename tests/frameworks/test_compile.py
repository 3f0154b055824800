"""A step inside a function that torch.compile has taken."""

import pytest
import torch
from helpers import OPTIMIZERS, Subject, noise
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

pytestmark = pytest.mark.slow


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:The .grad attribute")
@pytest.mark.parametrize("lr", [float, torch.tensor])
@pytest.mark.parametrize("subject", ["adamwt", "acutum-global"])
def test_a_compiled_training_step_is_right_and_a_schedule_recompiles_nothing(subject, lr):
    def run(wrap):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        optimizer = Subject(*OPTIMIZERS[subject], "auto")(model.parameters(), lr=lr(0.1))
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=9)

        @wrap
        def train_step(inputs):
            model(inputs).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        for seed in range(8):
            with torch.compiler.set_stance("fail_on_recompile" if seed else "default"):
                train_step(noise([(5, 4)], seed)[0])
            schedule.step()
        return list(model.parameters())

    torch.compiler.reset()
    backend = CompileCounterWithBackend("aot_eager")
    torch.testing.assert_close(run(torch.compile(backend=backend)), run(lambda x: x))
    assert backend.frame_count
