"""The report's outline. A section with nothing to show is left out."""

from windtunnel.report.blocks import Bars, Block, Fold, Gallery, Page, Section, Table
from windtunnel.report.conclusion import conclusion
from windtunnel.report.content import caveats, curves, evidence, profiles, resources, setting, verdicts
from windtunnel.report.content.commands import commands
from windtunnel.study.results import Results

FEW = 4  # variants, whose chart still leaves room for the command on the first screen
MANY = 12


def describe(results: Results) -> Page:
    plan, summary = results.plan, results.summary
    where = setting.sentence(results)
    chart, apply = [verdicts.chart(results, where), *verdicts.key(summary)], commands(results)
    opening = [*chart, *apply] if len(plan.variants) <= FEW else [*apply, *chart]
    sections = {
        "Before you rely on it": caveats.caveats(results),
        "Rung by rung": verdicts.rungs(summary),
        "What each factor does": verdicts.effects(summary),
        "Reaching the target": resources.target(summary),
        "Learning curves": curves.learning(results),
        "Where the time goes": resources.time(summary),
        "What limits a step": profiles.steps(results),
        "Memory, energy and cost": resources.use(summary),
        "Accuracy and F1": resources.quality(summary),
        "Scaling": curves.scaling(results),
        "What really ran": evidence.observed(results),
        "Mixed precision": [*evidence.precision(summary), *curves.loss_scale(results)],
        "Environment": setting.environment(results),
    }
    return Page(
        study=plan.study,
        question=plan.question,
        answer=conclusion(summary),
        setting=where,
        opening=[*opening, *verdicts.reasons(summary)],
        sections=[Section(title, [*map(_short, blocks)]) for title, blocks in sections.items() if blocks],
    )


def _short(block: Block) -> Block:
    """With many variants a section shows its main chart, and the rest on request."""
    if isinstance(block, Table) and len(block.rows) > MANY:
        return Fold(f"Table: {', '.join(block.columns[1:])}", [block])
    if isinstance(block, Gallery) and any(isinstance(c, Bars) and len(c.rows) > MANY for c in block.blocks):
        return Fold(f"Charts: {', '.join(chart.title for chart in block.blocks)}", [block])
    return block
