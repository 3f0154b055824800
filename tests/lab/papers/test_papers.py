import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from made_up import plan_for, study

from headway.lab.cli import parser
from headway.lab.papers import regret
from headway.lab.papers.claims import Lower
from headway.lab.papers.design import Finding
from headway.lab.papers.running import EXPERIMENTS, Replication
from headway.lab.train.randomness import seed_everything
from headway.lab.zoo import images
from headway.lab.zoo.datasets import Source

pytestmark = pytest.mark.usefixtures("quick_reports")
GENERATED = Source(generated=True)


@pytest.mark.parametrize("name", EXPERIMENTS)
@pytest.mark.slow
def test_every_experiment_runs(name, tmp_path, capsys):
    assert (
        parser.main(["paper", name, "--budget=smoke", "--threads=1", "--out", str(tmp_path)]) == 0
    )
    results = json.loads((tmp_path / "results.json").read_text())
    assert list(results["parts"]) == list(EXPERIMENTS[name].parts)
    assert {finding["part"] for finding in results["findings"]} == set(results["parts"])
    assert "regret" in name or "generated data" in capsys.readouterr().out
    assert results["findings"][0]["verdict"] in (tmp_path / "report.html").read_text()
    assert parser.main(["paper", "adamt-regret", "--budget=cpu", "--out", str(tmp_path)]) == 2


def test_the_list_and_the_estimate(capsys):
    assert parser.main(["paper"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == list(EXPERIMENTS)
    assert parser.main(["paper", "adamt-regret", "--budget=full", "--estimate"]) == 0
    assert capsys.readouterr().out.startswith("48 runs: about ")


@pytest.mark.slow
def test_sgds_best_weight_decay_goes_to_everyone(tmp_path):
    replication = Replication("acutum-cifar100", "smoke", GENERATED)
    replication.workloads = {"vgg": replication.workloads["vgg"]}
    analyses, _ = replication.run(tmp_path, progress=False, threads=1)
    pilot = json.loads((tmp_path / "vgg-weight-decay" / "results.json").read_text())
    best = min(
        (run for run in pilot["runs"] if run["spec"]["phase"] == "tuning"),
        key=lambda run: run["curves"]["validation/error"][-1],
    )
    decay = f"weight_decay={best['spec']['contender'].removeprefix('sgd-')}"
    assert all(decay in standing.source for standing in analyses["vgg"].standings)


@pytest.mark.parametrize(
    ("part", "count"), [("vgg", 14_723_136), ("resnet", 23_520_842), ("densenet", 6_956_298)]
)
def test_the_full_cifar_networks_have_their_usual_sizes(part, count):
    workload = Replication("acutum-cifar10", "full", GENERATED).workloads[part]
    with torch.device("meta"):
        assert sum(p.numel() for p in workload.model().parameters()) == pytest.approx(
            count, rel=1e-3
        )


def test_each_augmented_image_is_a_crop_or_its_mirror():
    torch.manual_seed(0)
    batch = torch.randint(256, (200, 3, 6, 6), dtype=torch.uint8)
    found = set()
    for padded, result in zip(
        torch.nn.functional.pad(batch, [4] * 4, value=128), images.crop_and_flip(batch), strict=True
    ):
        crops = {(y, x): padded[:, y : y + 6, x : x + 6] for y in range(9) for x in range(9)}
        (match,) = [
            (*corner, mirrored)
            for corner, crop in crops.items()
            for mirrored in (False, True)
            if torch.equal(crop.flip(2) if mirrored else crop, result)
        ]
        found.add(match)
    assert [len(set(values)) for values in zip(*found, strict=True)] == [9, 9, 2]


def test_the_gans_one_loss_gives_each_network_its_own_gradient():
    workload = Replication("acutum-gan", "smoke", GENERATED).workloads["gan"]
    model, batch = workload.model(), next(iter(workload.train))
    torch.manual_seed(0)
    workload.compute_loss(model, batch).backward()
    torch.manual_seed(0)
    real, fake = batch[0].flatten(1), model.sample(batch[0])
    doubt, belief = 1 - model.critic(fake).sigmoid(), model.critic(real).sigmoid()
    losses = {
        model.critic: -(belief.log() + doubt.log()).mean(),
        model.generator: -(1 - doubt).log().mean(),
    }
    for network, loss in losses.items():
        expected = torch.autograd.grad(loss, list(network.parameters()), retain_graph=True)
        torch.testing.assert_close([p.grad for p in network.parameters()], list(expected))


def test_the_vaes_loss_is_the_negative_elbo():
    workload = Replication("adamt-vae", "smoke", GENERATED).workloads["vae"]
    model, batch = workload.model(), next(iter(workload.train))
    pixels, laws = batch[0].flatten(1), torch.distributions
    mean, log_variance = model.encode(pixels).chunk(2, dim=1)
    posterior = laws.Normal(mean, log_variance.exp().sqrt())
    torch.manual_seed(0)
    likelihood = laws.Bernoulli(logits=model.decode(posterior.rsample()), validate_args=False)
    elbo = likelihood.log_prob(pixels).sum(1) - laws.kl_divergence(
        posterior, laws.Normal(0, 1)
    ).sum(1)
    torch.manual_seed(0)
    torch.testing.assert_close(workload.compute_loss(model, batch), -elbo.mean())


@pytest.mark.slow
def test_regret_equals_online_gradient_descent_worked_by_hand(tmp_path):
    replication = Replication("acutum-regret", "smoke", GENERATED)
    workload = replication.workloads["coin-flips"]
    analyses, _ = replication.run(tmp_path, progress=False)
    _, regrets, _ = regret.Theorem(regret.acutum_bound, ())._measure(
        analyses["coin-flips"], workload
    )

    seed_everything(1)
    x, loss = workload.model().x.detach().numpy(), 0.0
    seed_everything(1, 1)
    gradients = np.array([g.numpy() for g in workload.train()])
    for t, g in enumerate(gradients, 1):
        loss += g @ x
        x = np.clip(x - regret.ACUTUM["alpha"] * math.sqrt(16 / t) * g, -1, 1)
    best = np.minimum(gradients.sum(axis=0), -gradients.sum(axis=0)).sum()
    assert regrets["sgd"][0, -1] == pytest.approx(loss - best, rel=1e-6)


@pytest.mark.parametrize(
    ("gain", "by", "verdict"),
    [
        (1.0, 0, "holds"),
        (-1.0, 0, "does not hold"),
        (0.0, 0, "equivalent within the margin"),
        (0.0, 0.001, "undecided"),
        (1.0, 2, "does not hold"),
    ],
)
def test_a_claims_verdict(gain, by, verdict):
    def curve_of(spec):
        is_ours = spec.contender == "ours"
        return [9.0, 5.0, 5.0 + is_ours * (0.01 * (-1) ** spec.seed - gain)]

    plan = plan_for(["rival", "ours"], seeds=4)
    analysis, claim = (
        study(plan, curve_of),
        Lower("", "ours", ("rival",), "train/loss", by=by),
    )
    assert [finding.verdict for finding in claim("", analysis, None, 0)] == [verdict]
    assert "+0 (" in replace(claim, at=0.5)("", analysis, None, 0)[0].measured
    first, second = (claim("", analysis, None, look)[0].effect for look in (0, 1))
    assert second.low < first.low < first.high < second.high
    assert first.margin == pytest.approx(0.05)


@pytest.mark.slow
def test_a_study_grows_only_while_a_claim_is_open_and_keeps_what_was_decided(tmp_path):
    def claim(part, analysis, workload, look):
        late = "holds" if look else "undecided"
        return [Finding("early", part, f"{look}", "holds"), Finding("late", part, f"{look}", late)]

    replication = Replication("adamt-logreg", "smoke", GENERATED)
    pair = replication.experiment.contenders("logreg")[:2]
    replication.experiment = replace(
        replication.experiment, claims=[claim], contenders=lambda _: pair
    )
    for _ in range(2):  # the second time, it only reopens
        analyses, findings = replication.run(tmp_path, 3, progress=False, threads=1)
        assert [(x.measured, x.verdict) for x in findings] == [("0", "holds"), ("1", "holds")]
        assert analyses["logreg"].plan.seeds == 8


def test_only_the_contenders_that_a_claim_needs_are_run():
    names = [
        [x.name for x in EXPERIMENTS["acutum-cifar10"].contenders(y)] for y in ("vgg", "resnet")
    ]
    assert names[1] == ["adam", "amsgrad", "adamw", "acutum-paper"]
    assert names[0] == [*names[1], "sgd"]
