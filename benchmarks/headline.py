"""`headway bench` as Markdown, with a chart against all peers and with DeepSpeed's among them.

python benchmarks/headline.py CHART.png [ROUNDS]

DeepSpeed is optional. It builds without a GPU, given ninja and DS_ACCELERATOR=cpu.
"""

import sys
from importlib import import_module
from importlib.util import find_spec

from matplotlib.figure import Figure

from headway.lab.bench import steps

ADAMS, SGDS = (dict(family) for family in steps.FAMILIES)
RATIOS = list(steps.RATIOS)
if find_spec("deepspeed"):
    ADAMS["DeepSpeed CPUAdam"] = import_module("deepspeed.ops.adam").DeepSpeedCPUAdam
    RATIOS.insert(1, ("AdamWT", "DeepSpeed CPUAdam"))
CHARTED = (
    "AdamW default",
    "AdamW foreach",
    "AdamW fused",
    "DeepSpeed CPUAdam",
    "AdamWT",
    "AdamWT bfloat16",
)


def print_table(timings, rows):
    print(f"\n| | {' | '.join(x.model for x in timings)} |\n|---{'|--:' * len(timings)}|")
    for label, cell in rows:
        print(f"| {label} | {' | '.join(map(cell, timings))} |")


def ratio(ours, peer):
    return f"{ours} / {peer}", lambda x: f"{x.seconds[ours] / x.seconds[peer]:.2f}"


def time(label):
    return f"{label}, ms", lambda x: f"{1e3 * x.seconds[label]:.3g}"


def rate(label, size):
    return f"{label}, GB/s", lambda x: f"{size * x.parameters / x.seconds[label] / 1e9:.0f}"


def draw(timings, path):
    labels = [label for label in CHARTED if label in ADAMS]
    colours = ["#0072B2" if "AdamWT" in label else "#999999" for label in labels]
    figure = Figure((9, 2.6), layout="constrained")
    for axes, timing in zip(figure.subplots(1, len(timings), sharey=True), timings, strict=True):
        bars = axes.barh(labels, [1e3 * timing.seconds[x] for x in labels], color=colours)
        axes.bar_label(bars, fmt="%.3g", padding=2, fontsize="small")
        size = f"{timing.tensors} tensors, {timing.parameters / 1e6:.3g} M"
        axes.set_title(f"{timing.model}: {size}", fontsize="medium")
        axes.set(xticks=[], xmargin=0.2)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.invert_yaxis()
    figure.suptitle("Milliseconds for a step inside a training loop, on the CPU", fontsize="medium")
    figure.savefig(path, dpi=110)


def main(path, rounds="5"):
    print("First step, cold and warm:", *(f"{x:.2f} s" for x in steps.first_steps()))
    timings = [
        x for name in steps.MODELS for x in steps.time_model(name, int(rounds), (ADAMS, SGDS))
    ]
    alone, in_loop = timings[::2], timings[1::2]
    for each in in_loop, alone:
        print_table(each, [ratio(*pair) for pair in RATIOS])
    rates = [rate(*item) for item in steps.BYTES_MOVED.items()]
    bandwidth = "memory bandwidth, GB/s", lambda x: f"{x.bandwidth / 1e9:.0f}"
    print_table(alone, [*map(time, steps.BYTES_MOVED), *rates, bandwidth])
    draw([x for x in in_loop if x.model in ("densenet", "lora", "gpt2")], path)


if __name__ == "__main__":
    main(*sys.argv[1:])
