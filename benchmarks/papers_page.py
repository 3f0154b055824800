"""Rewrites the generated parts of docs/papers.md from what `headway paper` has found.

python benchmarks/papers_page.py [STUDIES]

Each finished part under STUDIES replaces its entry in docs/papers.json, the source of the page.
"""

import re
import sys
from collections import defaultdict
from pathlib import Path

import msgspec
from matplotlib.figure import Figure

from headway.lab.papers.claims import Lower
from headway.lab.papers.outcome import Outcome
from headway.lab.papers.running import EXPERIMENTS

DOCS = Path(__file__).parents[1] / "docs"
TRAINING = {name: x for name, x in EXPERIMENTS.items() if isinstance(x.claims[0], Lower)}
COLOURS = {
    "holds": "#009E73",
    "does not hold": "#D55E00",
    "equivalent within the margin": "#0072B2",
    "undecided": "#999999",
}


def read(studies=None):
    """By "experiment/part"."""
    outcomes = msgspec.json.decode((DOCS / "papers.json").read_bytes(), type=dict[str, Outcome])
    keys = [f"{name}/{part}" for name, experiment in TRAINING.items() for part in experiment.parts]
    for key in keys if studies else ():
        if (path := Path(studies, key.replace("/", "-cpu/") + ".json")).exists():
            outcomes[key] = msgspec.json.decode(path.read_bytes(), type=Outcome)
    return {key: outcomes[key] for key in keys if key in outcomes}


def claims_in(experiment, part):
    about_it = (x for x in experiment.claims if x.parts is None or part in x.parts)
    return sum(len(claim.rivals) for claim in about_it if claim.is_papers)


def summary(outcomes):
    for paper in "AdamT", "Acutum":
        own = {name: x for name, x in TRAINING.items() if name.startswith(paper.lower())}
        total = sum(claims_in(x, part) for x in own.values() for part in x.parts)
        found = defaultdict(list)
        for key, outcome in outcomes.items():
            for x in outcome.findings if key.partition("/")[0] in own else ():
                rival = f"`{key}`, against {x.effect.rival}"
                found[x.is_papers, x.verdict].append(f"{x.claim[0].lower()}{x.claim[1:]} ({rival})")
        tested = sum(len(x) for (is_papers, _), x in found.items() if is_papers)
        yield f"**{paper}** makes {total} claims about training, of which {tested or 'none'} "
        yield f"{'have' if tested > 1 else 'has'} been tested here.\n\n"
        for is_papers in True, False:
            for verdict in COLOURS:
                if claims := found[is_papers, verdict]:
                    lead = verdict.capitalize() if is_papers else f"Our own question, {verdict}"
                    yield f"- {lead}: {'; '.join(claims)}.\n"
        yield "\n" * any(found.values())


def details(outcomes):
    missing = []
    for name, experiment in TRAINING.items():
        missing += (f"`{name}/{x}`" for x in experiment.parts if f"{name}/{x}" not in outcomes)
        done = [outcomes[key] for part in experiment.parts if (key := f"{name}/{part}") in outcomes]
        yield f"### {name}\n\n{experiment.title}.\n\n" * bool(done)
        for x in done:
            sizes = f"{x.steps:,} steps, {x.trials} trials and {x.seeds} seeds"
            yield f"`{x.workload}` was tuned for {x.measure.replace('test', 'validation')}, with "
            yield f"{sizes}, which made {x.runs:,} runs on {x.device}.\n\n"
            yield "| Claim | Measured | Margin | Verdict |\n|---|---|--:|---|\n"
            for y in x.findings:
                claim = y.claim + " (our own question)" * (not y.is_papers)
                yield f"| {claim} | {y.measured} | {y.effect.margin:.2g} | {y.verdict} |\n"
            yield f"\n| Contender | Final {x.measure} | Best settings |\n|---|--:|---|\n"
            yield from (f"| {k} | {y.score:#.4g} | `{y.line}` |\n" for k, y in x.winners.items())
            yield "\n"
    if missing:
        yield f"### Not run yet\n\nThese have no results: {', '.join(missing)}.\n\n"


def page(text, outcomes):
    for part in summary, details:
        start, end = f"<!-- {part.__name__}: generated -->\n", f"<!-- end of {part.__name__} -->"
        before, after = re.split(f"{start}.*{end}", text, flags=re.DOTALL)
        text = before + start + "".join(part(outcomes)) + end + after
    return text


def draw(outcomes, path):
    rows = [(key, x) for key, outcome in outcomes.items() for x in outcome.findings]
    figure = Figure((9, 1.2 + 0.24 * len(rows)), layout="constrained")
    axes = figure.subplots()
    axes.axvspan(-1, 1, color="#EEEEEE")
    axes.axvline(0, color="black", linewidth=0.8)
    for at, (_, finding) in enumerate(rows):
        x, colour = finding.effect, COLOURS[finding.verdict]
        if None not in (x.low, x.high):
            axes.plot([x.low / x.margin, x.high / x.margin], [at, at], color=colour)
        axes.plot(x.difference / x.margin, at, "o", color=colour, label=finding.verdict)
    labels = [f"{key}: {x.claim}, against {x.effect.rival}" for key, x in rows]
    axes.set_yticks(range(len(rows)), labels, fontsize="x-small")
    axes.set(ylim=(len(rows) - 0.5, -0.5), xlabel="Difference from the rival, in margins")
    legend = dict(zip(*axes.get_legend_handles_labels()[::-1], strict=True))
    figure.legend(legend.values(), legend, loc="outside upper right", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    outcomes, path = read(*sys.argv[1:]), DOCS / "papers.md"
    (DOCS / "papers.json").write_bytes(msgspec.json.format(msgspec.json.encode(outcomes)) + b"\n")
    path.write_text(page(path.read_text("utf-8"), outcomes), "utf-8")
    draw(outcomes, DOCS / "images" / "claims.png")
