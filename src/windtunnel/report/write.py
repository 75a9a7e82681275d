"""report.html, report.md and figures/, from a study's results."""

from collections.abc import Container
from pathlib import Path

from windtunnel.config.errors import WindtunnelError
from windtunnel.config.files import write_atomically
from windtunnel.report.content.page import describe
from windtunnel.report.render.figures import to_pngs
from windtunnel.report.render.markdown import to_markdown
from windtunnel.report.render.sheet import is_ours
from windtunnel.report.render.web import to_html
from windtunnel.study.results import Results


def write_report(results: Results, out: Path) -> None:
    page = describe(results)
    figures = {out / "figures" / f"{name}.png": png for name, png in to_pngs(page.charts()).items()}
    texts = {out / "report.md": to_markdown(page), out / "report.html": to_html(page)}
    try:
        for path in figures:
            write_atomically(path, figures[path])
        for path in texts:
            write_atomically(path, texts[path])
        remove_figures(out, keep=figures)
    except OSError as error:
        remedy = "The trials are in the store: choose another folder, or mend this one, and run again."
        raise WindtunnelError(f"Can't write the report to {out}: {error.strerror}. {remedy}") from error


def remove_figures(out: Path, keep: Container[Path] = ()) -> None:
    """Only those that we drew."""
    for path in (out / "figures").glob("*.png"):
        if path not in keep and is_ours(path):
            path.unlink()
