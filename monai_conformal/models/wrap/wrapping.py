"""Make the bundle in a scratch folder, try it there, and only then give it its name."""

import os
import shlex
from collections.abc import Sequence
from contextlib import AbstractContextManager, chdir, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

from monai_conformal.errors import InputError, listed
from monai_conformal.models.model import Model
from monai_conformal.models.preprocessing import as_input_error
from monai_conformal.models.wrap.outputs import Outputs, outputs_of
from monai_conformal.models.wrap.script import running_script
from monai_conformal.models.wrap.source import Source
from monai_conformal.models.wrap.trial import Trial, largest_difference, try_source
from monai_conformal.models.wrap.watch import COMMAND_LINE, INTERNET, Stopped, watched
from monai_conformal.models.wrap.writing import write_bundle
from monai_conformal.settings import as_word
from monai_conformal.tasks import TASKS, as_policy
from monai_conformal.tasks.policy import check_distinct

_TAKES = {
    "grey": "grey pictures, and DICOM reaches it as an 8-bit PNG would",
    "rgb": "colour pictures, and DICOM reaches it as an 8-bit PNG would",
    "dicom": "DICOM images, with its own reader",
    "volume": "volumes, and a series reaches it as its NIfTI file would",
}


def wrap(
    name: str, out: Path, weights: Path | None = None, classes: Sequence[str] = (), task: str | None = None
) -> str:
    """Write the bundle whole or not at all, and return a text on what it is."""
    task = str(as_word(task)) if task else None
    _check_options(out, classes, task)
    target = out.resolve()
    home = next(folder for folder in target.parents if folder.exists())
    with TemporaryDirectory() as cases, TemporaryDirectory(dir=home, prefix=".", suffix=".partial") as scratch:
        root = Path(scratch, target.name)
        with _opened(name, weights and weights.expanduser().absolute()) as source:
            trial = try_source(source, Path(cases))
            outputs = outputs_of(source, trial, task, classes)
        write_bundle(root, target.name, source, trial, outputs)
        try:
            difference = _try_bundle(root, trial, outputs, Path(cases))
        except InputError as error:
            cause = str(error).replace(str(root), str(out))
            raise InputError(
                f"The bundle made from {name} failed its test run, so nothing was written. {cause}"
            ) from error
        target.parent.mkdir(parents=True, exist_ok=True)
        root.rename(target)  # which fails on a folder that has been filled since
    notes = [*source.notes, *trial.notes]
    if not (classes or source.classes or outputs.names == ("pred",)):
        notes.append("The outputs have numbers for names. To name them, wrap again with --classes.")
    if not (task or source.task):
        notes.append("The task was inferred from the model. If it is wrong, wrap again with --task.")
    return "\n".join(
        [
            f"Wrote {out}: {outputs.task}, with the outputs {listed(map(repr, outputs.names))}.",
            f"It takes {_TAKES[trial.form]}.",
            f"On a synthetic test image, its outputs differ from the original model's by at most {difference:.2g}.",
            *notes,
            f"Next: monai-conformal init {shlex.quote(str(out))}",
        ]
    )


def _check_options(out: Path, classes: Sequence[str], task: str | None) -> None:
    if os.path.lexists(out) and not (out.is_dir() and not any(out.iterdir()) and out.resolve() != Path.cwd()):
        raise InputError(f"{out} exists, and is never replaced. Move it, or give another --out.")
    if task and task not in TASKS:
        raise InputError(f"--task {task} is not known. Give one of {listed(TASKS)}.")
    if not all(classes):
        raise InputError("--classes has an empty name. Give one name per output, with commas between them.")
    try:
        check_distinct("--classes", classes)
    except ValueError as error:
        raise InputError(f"{error}.") from None


def _opened(name: str, weights: Path | None) -> AbstractContextManager[Source]:
    file = Path(name).expanduser()
    if file.suffix.lower() == ".py":
        return running_script(file.absolute(), weights)
    if file.is_file():
        raise InputError(
            f"{name} is not a Python file. Give the .py file that defines the network, and give its weights with "
            "--weights."
        )
    from monai_conformal.models.wrap.hub import hub_classifier  # transformers takes seconds to import

    return nullcontext(hub_classifier(name, weights))


def _try_bundle(root: Path, trial: Trial, outputs: Outputs, cases: Path) -> float:
    """As `infer` would, away from the source's folder and with its modules forgotten."""
    keys = {"task": outputs.task, "alpha": 0.5, **TASKS[outputs.task].bare_keys}
    try:
        with chdir(cases), watched() as seen:
            model = Model(root, "cpu", as_policy(keys), outputs.names)
            difference = largest_difference(model, trial)
    except Stopped:
        raise InputError("It would train or save when it is loaded. Take that out of the network's code.") from None
    except Exception as error:  # the user's code
        raise as_input_error(error, "It failed", "Import your modules at the top of their files") from error
    if needs := [one for one in dict.fromkeys(seen.reads) if _is_elsewhere(one, root, cases)]:
        raise InputError(
            f"It would still read {listed(needs, 3)}, but a bundle must be self-contained. Write the values that the "
            "network and the preprocessing take from there into the script."
        )
    return difference


def _is_elsewhere(read: str, *ours: Path) -> bool:
    """What is gone again was a scratch file."""
    is_lasting = os.path.lexists(read) and read != gettempdir()
    return read in (COMMAND_LINE, INTERNET) or (is_lasting and not any(map(Path(read).is_relative_to, ours)))
