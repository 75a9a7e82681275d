"""Runs the published studies, keeps their results in docs/published/, and writes docs/published.md from those.

    python benchmarks/published.py run [STUDY]... [--scale full] [--minutes N] [--dry] [-S KEY=VALUE]...
    python benchmarks/published.py keep RESULTS...
    python benchmarks/published.py page

`run` takes the studies that you name, in your order, or else all that can test a claim, with the fewest seconds per
claim first. It skips one whose results are kept for this GPU and PyTorch, and saves after every round. The same command
carries on, also on another machine with the same GPU and a copy of --out. At brief scale it trains only what the claims
need: three rounds, and up to five while a claim, or whether its advice pays, is unresolved. Without --folder, made-up
JPEGs replace an ImageNet-style folder, and are kept as timing only. Neither `run` nor `keep` replaces kept results with
a run that tests less.
"""

import argparse
import logging
import math
from collections.abc import Sequence
from pathlib import Path

from made_up import write_jpegs
from replication.catalog import MADE_UP, published, reads_folder, sized_for_made_up
from replication.costs import Costs
from replication.keeping import keep
from replication.kept import read_kept
from replication.measuring import Job, TimeLimit, measure
from replication.page import write_page
from replication.work import Round, Work

from windtunnel.cli.console import plain_errors
from windtunnel.config.load import dotted, load_params
from windtunnel.config.machine import Machine
from windtunnel.config.params import Params
from windtunnel.measure.probe import probe
from windtunnel.report import numbers as n
from windtunnel.study.planning.variants import load_study
from windtunnel.system.errors import BadInput, WindtunnelError
from windtunnel.system.project import Project

DOCS = Path(__file__).parents[1] / "docs"
log = logging.getLogger("windtunnel.published")


def run(options: argparse.Namespace) -> None:
    if not options.minutes > 0:
        raise BadInput(f"--minutes must be above 0, not {options.minutes:g}. Leave it out to set no limit.")
    limit, project, machine = TimeLimit(60 * options.minutes), Project.here(), probe()
    if not (machine.gpus or options.dry):
        raise BadInput(
            "The published studies need an NVIDIA GPU. Run this where `windtunnel doctor` lists one, or add --dry to "
            "list what is left to measure."
        )
    kept = {one.study: one for one in read_kept(options.docs) if one.scale == options.scale}
    costs = Costs(read_kept(DOCS))
    jobs = [_job(given, options, machine, project) for given in options.studies or published()]
    pending = [(job, job.remaining(kept.get(job.work.study.name))) for job in jobs]
    if not options.studies:
        pending = [(job, rounds) for job, rounds in pending if job.work.claims]
        pending.sort(key=lambda pair: _seconds_per_claim(pair[0], pair[1], costs))
    for job, rounds in pending:
        print(_listing(job, rounds, costs), flush=True)
    if options.dry:
        return
    failed = []
    for job, rounds in pending:
        if not rounds and job.earlier() and not job.is_covered_by(kept.get(job.work.study.name)):
            job.keep(options.docs)
        if not rounds or limit.left <= 0 or limit.left < (_seconds(job, rounds[:1], costs) or 0) <= limit.seconds:
            continue
        if reads_folder(job.work.study) and not options.folder:
            write_jpegs(options.out / MADE_UP)
        try:
            measure(job, project, costs, limit, options.docs, report=not options.no_report)
        except WindtunnelError as error:
            log.error("%s", error)
            failed.append(job.work.study.name)
    if not options.no_report:
        write_page(options.docs)
    if failed:
        raise WindtunnelError(
            f"These did not finish: {', '.join(failed)}. Run again to retry them; `keep` takes one from "
            f"{options.out} as it is."
        )
    if left := [job.work.study.name for job, rounds in pending if rounds and job.carrying_on().remaining(None)]:
        print(f"Still to do: {', '.join(left)}. Run the command again{', without --again' * options.again}.")


def _job(given: str, options: argparse.Namespace, machine: Machine, project: Project) -> Job:
    file = given if options.folder else sized_for_made_up(given)
    settings = [f"study={file}", f"scale={options.scale}"]
    params = load_params(project, [*settings, *options.set])
    study = load_study(file, dotted(params), len(machine.gpus), project)
    if not study.source or study.name not in published():
        raise BadInput(f"{given} is not a published study. Run it with `windtunnel run`.")
    path = getattr(options, study.entries[0].overrides["data.name"])
    if path is None and reads_folder(study):
        path = options.out / MADE_UP
    typed = {setting.partition("=")[0].strip() for setting in options.set}
    chose_repeats = params.repeats != "auto" and ("repeats" in typed or params.repeats != Params().repeats)
    work = Work(
        study,
        gpus=max(1, len(machine.gpus)) * params.launch.nodes,
        only=options.only,
        repeats=int(params.repeats) if chose_repeats else None,
        first_seed=params.seed,
        may_profile=params.measure.profile,
    )
    if not work.selected:
        names = n.listed([f"`{entry.name}`" for entry in study.entries])
        raise BadInput(f"--only leaves no variant of {study.name} that can run here. At this scale it has {names}.")
    settings += [f"data.path={path or 'null'}", *options.set]
    out = options.out / f"{study.name}-{options.scale}"
    return Job(work, settings, out, machine, load_params(project, settings).data.path, options.again)


def _seconds(job: Job, rounds: Sequence[Round], costs: Costs) -> float | None:
    known = {entry.name: cost for entry in job.work.selected if (cost := costs.of(entry))}
    trials = [name for one in rounds for name in one.trials]
    profiles = [name for one in rounds for name in one.profiles]
    if not known.keys() >= {*trials, *profiles}:
        return None
    return sum(known[name].trial for name in trials) + sum(known[name].profile for name in profiles)


def _seconds_per_claim(job: Job, rounds: Sequence[Round], costs: Costs) -> float:
    seconds = _seconds(job, rounds, costs)
    return seconds / len(job.work.claims) if seconds is not None else math.inf


def _listing(job: Job, rounds: Sequence[Round], costs: Costs) -> str:
    name, claims = job.work.study.name, job.work.claims
    if not rounds:
        return f"{name} has nothing left to measure."
    counts = {"trial": sum(len(one.trials) for one in rounds), "profile": sum(len(one.profiles) for one in rounds)}
    runs = n.listed([n.counted(count, noun) for noun, count in counts.items() if count])
    seconds = _seconds(job, rounds, costs)
    estimate = "no estimate" if seconds is None else f"about {seconds:,.0f} s"
    heading = f"{name}: {runs} in {n.counted(len(rounds), 'round')}, {estimate}, for {n.counted(len(claims), 'claim')}."
    whole = {claim.text: len(claim.cells) for claim in job.work.study.claims}
    partly = [" (Only some cases run, which can refute it.)" * (len(c.cells) < whole[c.text]) for c in claims]
    return "\n  ".join([heading, *(claim.text + note for claim, note in zip(claims, partly, strict=True))])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    running, keeping, writing = (commands.add_parser(name) for name in ("run", "keep", "page"))
    for command in (running, keeping, writing):
        command.add_argument("--docs", type=Path, default=DOCS, help="where the data and the page go")
    option = running.add_argument
    option("studies", nargs="*", help="names or files; by default, all that can test a claim")
    option("--scale", choices=("brief", "full"), default="brief")
    option("--minutes", type=float, default=math.inf, help="start no round that is expected to end later than this")
    option("--dry", action="store_true", help="only list the studies, with their claims and their estimated seconds")
    option("--only", action="append", default=[], metavar="WORDS", help="train the variants named with all these words")
    option("--out", type=Path, default=Path("results/published"), help="for the results folders")
    option("--no-report", action="store_true", help="write neither the folders' reports nor the page")
    option("--again", action="store_true", help="start again, also the studies that are kept already")
    option("-S", dest="set", action="append", default=[], metavar="KEY=VALUE")
    for name in ("cifar10", "cifar100", "folder"):
        option(f"--{name}", metavar="PATH", help=f"data.path for the studies whose data.name is {name}")
    keeping.add_argument("folders", nargs="+", type=Path)
    options = parser.parse_args()
    if options.command == "run":
        run(options)
        return
    for folder in getattr(options, "folders", ()):
        keep(folder, options.docs)
        write_page(options.docs)  # the next folder may be refused
    if options.command == "page":
        write_page(options.docs)


if __name__ == "__main__":
    with plain_errors():
        main()
