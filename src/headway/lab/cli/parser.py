"""The command line. Imports nothing heavy until it knows what is wanted."""

import argparse
import sys
from collections.abc import Callable, Sequence
from importlib import import_module

import headway
from headway.lab.errors import LabError, check_extra


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(arguments))
    try:
        if (command := options.pop("command")) == "check":
            return int(import_module("headway.lab.bench.check").check(**options))
        check_extra()
        getattr(import_module("headway.lab.cli.commands"), command)(**options)
    except LabError as error:
        print(f"headway: {str(error).splitlines()[0]}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("headway: stopped; a study resumes with the same command", file=sys.stderr)
        return 130
    return 0


def _fractions(text: str) -> list[float]:
    return [float(part) for part in text.split(",")]


def _add_where(add: Callable[..., object]) -> None:
    """Where the data is, and where runs and results go."""
    add("--data", metavar="DIR", help="a folder of Parquet files (default: the Hugging Face Hub)")
    add("--partial", action="store_true", help="accept part of a data set")
    add("--out", metavar="DIR", help="the study's folder (default: one under studies/)")
    add("--device", help="cpu, cuda, cuda:1, ... (default: cuda if there is one)")
    add("--bfloat16", action="store_true", help="run the model under bfloat16 autocast")
    add("--workers", type=int, metavar="N", help="runs at a time on this machine (default: 1)")
    add("--threads", type=int, metavar="N", help="for each run (default: cores / workers)")
    add("--ray", metavar="ADDRESS", help="run on this Ray cluster")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="headway", description=headway.__doc__)
    parser.add_argument("--version", action="version", version=headway.__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, purpose: str) -> argparse.ArgumentParser:
        # An option that is left out takes its default from the function that does the work.
        return commands.add_parser(
            name, help=purpose, description=purpose, argument_default=argparse.SUPPRESS
        )

    add = command(
        "compare", "Tune optimizers equally on one workload, and judge the winners."
    ).add_argument
    add(
        "workload",
        help="FILE.py:NAME, or digits, fashion-logreg, mnist-mlp, cifar10-cnn, suite-transformer, "
        "suite-cnn, suite-mlp, suite-vae, final-gated, final-strips, "
        "final-vit or final-large-batch",
    )
    add(
        "--optimizers",
        metavar="A,B",
        help="names or FILE.py:NAME, the baseline first (default: adam,sgd,adamt,acutum)",
    )
    add(
        "--set",
        dest="changes",
        action="append",
        metavar="[NAME.]SETTING=VALUE",
        help="for one optimizer or all: fix a setting (beta2=0.95), or tune it over a range "
        "(adamw.lr=1e-5:1e-3) or a list (weight_decay=0,0.1); may be repeated",
    )
    add("--trials", type=int, metavar="N", help="the most settings tried for each (default: 40)")
    add("--seeds", type=int, metavar="K", help="the most fresh seeds for each (default: 10)")
    add("--steps", type=int, metavar="T", help="the length of a run (default: the workload's)")
    add("--search", choices=["adaptive", "quasi-random", "grid"], help="(default: adaptive)")
    add("--margin", type=float, metavar="X", help="a difference too small to matter (default: 1%%)")
    add("--no-stop-early", dest="stop_early", action="store_false", help="finish clear cases too")
    add(
        "--budgets", type=_fractions, metavar="0.5,0.75", help="also rerun winners at these lengths"
    )
    add("--evaluations", type=int, metavar="N", help="points on each curve (default: 20)")
    add("--seed", type=int, help="decides the search and every run's seed (default: 0)")
    _add_where(add)

    add = command(
        "paper", "Run one of the papers' experiments, or with no name, list them."
    ).add_argument
    add("name", nargs="?", default=None)
    add("--budget", choices=["smoke", "cpu", "full"], help="(default: cpu)")
    add(
        "--grow",
        type=int,
        metavar="N",
        help="times to quadruple a study with an open claim (default: 0)",
    )
    add("--estimate", action="store_true", help="show the cost, and stop")
    add("--stand-in", action="store_true", help="use grey CIFAR-10 in place of SVHN")
    _add_where(add)

    add = command("report", "Print a finished study and write its report again.").add_argument
    add("folder")

    add = command(
        "bench", "Time a step beside torch's optimizers on this machine's CPU."
    ).add_argument
    add("--models", metavar="A,B", help="of logreg,densenet,lora,resnet50,gpt2 (default: all)")
    add("--rounds", type=int, metavar="N", help="turns that each optimizer takes (default: 5)")

    add = command(
        "check", "Test and time the engines on this machine, for a bug report."
    ).add_argument
    add("--device", help="cpu, cuda, cuda:1, mps, xpu, ... (default: the accelerator, if any)")
    return parser
