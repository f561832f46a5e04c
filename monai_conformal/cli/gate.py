"""The commands of the release gate."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from monai_conformal.cli.console import check_out, progress, say, write_lines

app = Typer(no_args_is_help=True, rich_markup_mode=None, help="Release generated drafts with a bound on bad ones.")

_Table = Annotated[Path, Argument(metavar="TABLE", help="A draft table: CSV, TSV or xlsx.", show_default=False)]
_Policy = Annotated[Path, Option(help="The gate's policy: the mode, the target, and what a good draft is.")]
_Lines = Annotated[Path | None, Option(help="Where to write the JSON lines, if not to standard output.")]


@app.command()
def label(
    table: Annotated[Path, Argument(metavar="TABLE", help="A table with an id column.", show_default=False)],
    column: Annotated[str, Option(help="The column with the reports.")],
    out: _Lines = None,
    policy: Annotated[Path | None, Option(help="Use this gate policy's labeler in place of the rules.")] = None,
) -> None:
    """Give each chest report CheXbert's 14 labels."""
    from monai_conformal.gate.labels import label_table

    check_out(out, *filter(None, (table, policy)))
    write_lines(label_table(table, column, policy), out)


@app.command()
def calibrate(table: _Table, policy: _Policy, out: Annotated[Path, Option(help="The gate file to write.")]) -> None:
    """Fit and calibrate a gate on drafts with references."""
    from monai_conformal.gate.gate import calibrate_gate
    from monai_conformal.gate.release import summary

    check_out(out, table, policy)
    gate = calibrate_gate(policy, table)
    gate.save(out)
    print(summary(gate))


@app.command()
def apply(
    table: _Table, gate: Annotated[Path, Option(help="The file that gate calibrate wrote.")], out: _Lines = None
) -> None:
    """Release or withhold each draft."""
    from monai_conformal.gate.gate import Gate
    from monai_conformal.gate.release import OUTDATED, apply_gate, is_closed

    check_out(out, table, gate)
    fitted = Gate.load(gate)
    releases = apply_gate(fitted, table)
    write_lines((release.record() for release in releases), out)
    say(f"Released {sum(release.released for release in releases):,} of {len(releases):,} drafts.")
    if fitted.is_outdated:
        say(OUTDATED)
    elif any(is_closed(release) for release in releases):
        say("\n".join(["The gate is closed for some or all of them.", *fitted.advice()]))


@app.command()
def evaluate(
    table: _Table,
    policy: _Policy,
    out: Annotated[Path, Option(help="The folder for metrics.json, index.html and the figures.")],
    splits: Annotated[int, Option(min=2, max=10_000, help="How many random splits by patient.")] = 100,
    seed: Annotated[int, Option(min=0, help="Another seed gives other splits.")] = 0,
) -> None:
    """Measure the share of bad drafts released, and of good ones, over repeated splits."""
    from monai_conformal.audit.gate import GateEvaluation
    from monai_conformal.audit.page import check_folder
    from monai_conformal.gate.drafts import read_drafts
    from monai_conformal.gate.policy import as_gate_policy
    from monai_conformal.tables.table import naming

    check_folder(out)
    rules, drafts = as_gate_policy(policy), read_drafts(table, referenced=True)
    with naming(table):
        evaluation = GateEvaluation(rules, drafts, splits, seed, progress)
    evaluation.save(out)
    print(evaluation)
    say(f"Wrote {out / 'index.html'}.")
