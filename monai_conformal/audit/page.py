"""An audit as a folder: metrics.json, one self-contained index.html, and its figures and tables for a paper."""

import json
import warnings
from base64 import b64encode
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import Any

import matplotlib
from cycler import cycler
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from monai_conformal import __version__
from monai_conformal.audit.paper import PaperTable
from monai_conformal.errors import InputError
from monai_conformal.files import replacing, write_text
from monai_conformal.tables.table import write_table

# Okabe and Ito's colours, which colour-blind readers can tell apart. The markers carry the difference into print.
_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#777777"]
_STYLE: dict[Any, Any] = {
    "axes.prop_cycle": cycler(color=_COLOURS, marker=list("os^vDPX*")),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e6e6e6",
    "figure.constrained_layout.use": True,
    "font.size": 9,
    "legend.frameon": False,
    "lines.markersize": 4,
    "pdf.fonttype": 42,
    "svg.hashsalt": "",
    "text.parse_math": False,  # a group's name is text, whatever dollar signs it holds
}


@contextmanager
def house_style() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the tables still name every group
        yield


class Plot(Figure):
    """A figure that a notebook shows without pyplot having been set up."""

    def _repr_png_(self) -> bytes:
        with house_style():
            self.savefig(content := BytesIO(), format="png", dpi=90)
        return content.getvalue()


def check_folder(out: Path) -> None:
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. Give a folder for the audit.")
    page = out / "index.html"
    is_ours = page.is_file() and b"Made by monai-conformal" in page.read_bytes()
    ours = (out / name for name in ("index.html", "metrics.json", "rates.csv", "methods.txt"))
    if not is_ours and (other := next(filter(Path.exists, ours), None)):
        raise InputError(f"{other} is not from an audit, and would be overwritten. Move it, or give another folder.")


def write_audit(
    out: Path,
    template: str,
    metrics: Mapping[str, Any],
    figures: Mapping[str, Figure],
    tables: Sequence[PaperTable] = (),
    **more: Any,
) -> None:
    """Call it inside `house_style`. Everything is made before anything is written."""
    pages = Environment(loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined)
    pages.filters["percent"] = lambda share, places=1: "–" if share is None else f"{share:.{places}%}"
    drawn = {name: _drawn(figure) for name, figure in figures.items()}
    images = {name: f"data:image/svg+xml;base64,{b64encode(svg).decode()}" for name, (svg, _) in drawn.items()}
    page = pages.get_template(template).render(metrics=metrics, images=images, version=__version__, **more)
    text = json.dumps(metrics, indent=2, allow_nan=False)
    papers = {out / "figures" / f"audit-{name}.pdf": pdf for name, (_, pdf) in drawn.items()}
    papers |= {out / "tables" / f"audit-{table.name}.tex": table.latex().encode() for table in tables}
    for stale in {*out.glob("figures/audit-*.pdf"), *out.glob("tables/audit-*.tex"), *out.glob("tables/audit-*.csv")}:
        stale.unlink()
    for path, content in papers.items():
        with replacing(path) as scratch:
            scratch.write_bytes(content)
    for table in tables:
        write_table(out / "tables" / f"audit-{table.name}.csv", table.header, ([*map(str, row)] for row in table.rows))
    write_text(out / "metrics.json", text + "\n")
    write_text(out / "index.html", page)


def _drawn(figure: Figure) -> tuple[bytes, bytes]:
    """As SVG and as PDF. Laying it out is slow, so the second keeps the first's layout."""
    figure.savefig(svg := BytesIO(), format="svg", metadata={"Date": None})
    engine = figure.get_layout_engine()
    try:
        with matplotlib.rc_context({"figure.constrained_layout.use": False, "figure.autolayout": False}):
            figure.set_layout_engine(None)
            figure.savefig(pdf := BytesIO(), format="pdf", metadata={"CreationDate": None})
    finally:
        figure.set_layout_engine(engine)
    return svg.getvalue(), pdf.getvalue()
