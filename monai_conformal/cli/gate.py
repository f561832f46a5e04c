"""The commands of the release gate."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from monai_conformal.cli.console import check_out, progress, say, write_lines

app = Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    help="Make, audit and apply a release gate for report drafts.",
)

_Table = Annotated[
    Path, Argument(metavar="TABLE", help="A draft table (CSV, TSV or xlsx), such as draft writes.", show_default=False)
]
_Policy = Annotated[
    Path,
    Option(help="The gate policy file (YAML), which sets the mode, the target FDR, and what counts as a good draft."),
]
_Lines = Annotated[Path | None, Option(help="The JSON lines file to write. The default is standard output.")]


@app.command()
def label(
    table: Annotated[
        Path, Argument(metavar="TABLE", help="A table (CSV, TSV or xlsx) with a column id.", show_default=False)
    ],
    column: Annotated[str, Option(help="The name of the column that holds the report texts.")],
    out: _Lines = None,
    policy: Annotated[
        Path | None, Option(help="A gate policy file. Its labeler is used in place of the built-in rules.")
    ] = None,
) -> None:
    """Give each chest report of a table CheXbert's 14 labels.

    The command writes one JSON line per row, with the positive and the uncertain labels. A text that can't be read as
    an English chest report gets no labels.
    """
    from monai_conformal.gate.labels import label_table

    check_out(out, *filter(None, (table, policy)))
    write_lines(label_table(table, column, policy), out)


@app.command()
def calibrate(
    table: _Table, policy: _Policy, out: Annotated[Path, Option(help="The gate file (JSON) to write.")]
) -> None:
    """Fit and calibrate a gate on drafts with reference reports.

    The table needs a column reference, or a column aligned with your own verdicts (0 or 1). Use patients that the
    drafter was not trained on. For each group, the command prints what the gate releases, or what would open it.
    """
    from monai_conformal.gate.gate import calibrate_gate
    from monai_conformal.gate.release import summary

    check_out(out, table, policy)
    gate = calibrate_gate(policy, table)
    gate.save(out)
    print(summary(gate))


@app.command()
def apply(
    table: _Table, gate: Annotated[Path, Option(help="The gate file that gate calibrate wrote.")], out: _Lines = None
) -> None:
    """Release or withhold each draft of a table.

    The command writes one JSON line per row, with notes that say why a draft is withheld. In batch mode the table is
    the batch. The drafts must be made in the same way as those that calibrated the gate.
    """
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
        say("\n".join(["The gate is closed for some or all of these drafts.", *fitted.advice()]))


@app.command()
def evaluate(
    table: _Table,
    policy: _Policy,
    out: Annotated[
        Path,
        Option(help="The folder to write: index.html, metrics.json and figures/. An earlier audit in it is replaced."),
    ],
    splits: Annotated[int, Option(min=2, max=10_000, help="How many times the patients are split in half.")] = 100,
    seed: Annotated[int, Option(min=0, help="The seed of the random splits.")] = 0,
) -> None:
    """Audit a gate policy on drafts with reference reports.

    In each random split, half of the patients calibrate a gate, which is applied to the other half. The command
    measures the share of released drafts that are bad (FDR) and the share of good drafts that are released (power).
    """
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
