"""A person signs a text or rejects a draft. The report that results replaces the current one, or nothing changes."""

import json
import re
import shutil
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import cast

from sqlalchemy import Connection, literal, select

from monai_conformal.calibration.calibration import Calibration
from monai_conformal.dicom.header import read_header
from monai_conformal.errors import InputError, listed
from monai_conformal.files import PRIVATE_FILE
from monai_conformal.gate.drafts import MAX_CHARACTERS
from monai_conformal.gate.features import Meanings, is_stated
from monai_conformal.gate.labelers.base import NO_FINDING
from monai_conformal.gate.labelers.rules import RuleLabeler
from monai_conformal.gate.policy import label_called
from monai_conformal.node.monitoring.calibrations import load_gate
from monai_conformal.node.monitoring.state import Monitor
from monai_conformal.node.send.outbox import outgoing
from monai_conformal.node.store.actions import ReviewRecord, StaleError, Urgency, log_action
from monai_conformal.node.store.calibrations import is_bounded
from monai_conformal.node.store.ledger import (
    KeptDraft,
    KeptReport,
    Ledger,
    Revision,
    insert_report,
)
from monai_conformal.node.store.schema import monitors, read_rows, runs, studies
from monai_conformal.node.store.spool import Spool
from monai_conformal.node.work.reporter import image_hashes
from monai_conformal.notes import Note
from monai_conformal.pacs.destinations import Destination
from monai_conformal.reports.formats import write_report
from monai_conformal.reports.formats.sr_reader import cited_instances
from monai_conformal.reports.report import (
    Report,
    ReportedDraft,
    ReportedDraftRecord,
    ReportedImage,
    ReportRecord,
    Verification,
)
from monai_conformal.reports.revisions import reissued, stored_images
from monai_conformal.reports.values import text_lines
from monai_conformal.tables.names import comparable
from monai_conformal.tables.table import header_key
from monai_conformal.tasks.records import State

REVIEW_FILE = "review"  # beside the report that it made, for `recover`: no report holds the reader's urgency


def stated_rule_outs(calibration: Calibration, states: Mapping[str, str], text: str, meanings: Meanings) -> list[str]:
    """The titles of the ruled-out findings that the text states. `meanings` is the gate policy's `findings`.

    The rules read only English on the chest. For the rest, a sentence that is just a name counts.
    """
    labels = RuleLabeler().mentions(text)
    sentences = {comparable(one) for one in re.split(r"[.\n]|Impression:", text)}
    given = {header_key(name): own for name, own in meanings.items()}

    def is_in_text(name: str) -> bool:
        names = calibration.task.terms(name)
        namesakes = [label for label in map(label_called, names) if label and label != NO_FINDING]
        is_named = not sentences.isdisjoint(map(comparable, names))
        return is_named or is_stated(labels, [*namesakes, *given.get(header_key(name), ())])

    return [calibration.task.finding_title(name) for name in states if states[name] == "ruled_out" and is_in_text(name)]


class DiscordError(InputError):
    """The reader's urgency and the findings that they keep disagree. They may confirm both."""


@dataclass(frozen=True)
class Review:
    """`revision` is the one that the reviewer saw. With a `signature` its text is approved; without, it is rejected."""

    user: str
    revision: Revision
    model: str
    signature: tuple[str, str] | None  # DICOM person name and organization
    text: str
    keep_findings: bool
    missed: Collection[str] = ()  # the titles of the ruled-out findings that the recorded labels have
    suspended: bool = False  # whether a drift alarm has suspended rule-outs for the patient's group
    shifted: Collection[str] = ()  # the findings whose predictive values an alarm on prevalence has suspended
    urgency: Urgency | None = None  # a signature needs it
    confirmed: str = ""  # the urgency that the reviewer stands by, though told that the kept findings disagree
    submission: str = ""  # tells the form that was sent from any other


@dataclass(frozen=True)
class Reviewer:
    ledger: Ledger
    spool: Spool
    destinations: Mapping[str, Destination]

    def __call__(self, review: Review, calibration: Calibration) -> str:
        """Returns the action of its `ReviewRecord`. `calibration` is that of the current report."""
        images = self.ledger.images(review.revision)
        current = self.ledger.current_report(review.revision.study, review.model)
        if not (images and current and current.calibration == calibration.id):
            raise StaleError
        kept: KeptDraft = current.draft or {}
        before, drafted, states = kept.get("review"), draft_text(kept), current.record["findings"]
        keep_findings = review.keep_findings and (not before or before["findings_kept"])
        runs_now = self.ledger.latest_runs(current.record["study_uid"])
        run = next((one.state for one in runs_now if one.model == review.model), "")
        if keep_findings:
            _check_rule_outs(review, current.record, run == "failed")
            _check_rule_ins(review, calibration, states)
        seen = image_hashes(self.spool, images, current)
        done = ReviewRecord(action="rejected", user=review.user, findings_kept=keep_findings, images=seen)
        if "draft" in kept:
            done["drafter"] = (before or cast(ReportedDraftRecord, current.record["draft"]))["drafter"]
        cases = stored_cases(self.spool, current.record, current.files)
        report = reissued(calibration, current.record, cases, keep_findings)
        if review.signature:
            _check_signable(cases, run)
            text = _checked_text(review.text)
            if not review.urgency:
                raise InputError(
                    "Say whether the text reports a critical finding, another finding or nothing to act on."
                )
            if keep_findings:
                self._check_text(review.model, calibration, current, text)
                _check_urgency(review, calibration, states)
            edited = text != drafted if drafted else None
            report = replace(report, verification=Verification(*review.signature, text, edited))
            done["action"] = "written" if edited is None else "edited" if edited else "approved"
            done["urgency"] = review.urgency
        elif drafted:
            drafter, notes = done["drafter"], (Note("rejected"),)
            rejected = ReportedDraft(drafter["name"], drafter["fingerprint"], kept["gate"], notes=notes)
            report = replace(report, draft=rejected)
        elif not current.record.get("verification"):
            raise InputError("There is no draft to reject, and no signed text to retract.")
        draft: KeptDraft = {**kept, "review": done}
        # A changed study must lose the signature even if the model says the same, but must not undo a rejection.
        digest = f"{current.digest.split()[0]}{' verified' if review.signature else ''}"
        self._post(review, report, replace(current, digest=digest, record=report.record(), draft=draft), done)
        return done["action"]

    def _check_text(self, model: str, calibration: Calibration, current: KeptReport, text: str) -> None:
        engine = self.ledger.engine
        [monitor] = read_rows(engine, Monitor, select(monitors).filter_by(model=model, fingerprint=current.fingerprint))
        gate, _ = load_gate(engine, monitor, monitor.configured)
        meanings = gate.policy.findings if gate else {}
        if stated := stated_rule_outs(calibration, current.record["findings"], text, meanings):
            raise InputError(
                f"The model ruled out {listed(stated)}, but the text seems to say otherwise. Withdraw its findings."
            )

    def _post(self, review: Review, report: Report, kept: KeptReport, done: ReviewRecord) -> None:
        study, seen = review.revision
        folder = self.spool.new_report_folder(study, seen + 1)
        try:
            written, sends = outgoing(self.destinations, write_report(report, folder))
            (record := folder / REVIEW_FILE).touch(PRIVATE_FILE)
            record.write_text(json.dumps(done))
            files = self.spool.keep_report(folder, written | {REVIEW_FILE: record})
            kept = replace(kept, files={kind: files[kind] for kind in written})
            with self.ledger.engine.begin() as connection:
                _advance(connection, review.revision)
                number = insert_report(connection, Revision(study, seen + 1), review.model, kept, sends)
                detail = {"model": review.model, "report": number, "findings_kept": done["findings_kept"]}
                given = {"urgency": done.get("urgency"), "submission": review.submission}
                detail |= {key: value for key, value in given.items() if value}
                log_action(connection, review.user, _logged(done, kept), study, **detail)
        except (InputError, OSError):  # after a database's error the commit may have gone through, so the files stay
            shutil.rmtree(folder)
            raise


def draft_text(kept: KeptDraft | None) -> str:
    """Empty if there is no drafter, or it wrote nothing."""
    return plain_text(str(kept["draft"]["text"])) if kept and "draft" in kept else ""


def _logged(done: ReviewRecord, kept: KeptReport) -> str:
    if draft_text(kept.draft):
        return f"{done['action']} the draft"
    return "took the text back" if done["action"] == "rejected" else "wrote the text"


def stored_cases(spool: Spool, record: ReportRecord, files: Mapping[str, str]) -> list[ReportedImage]:
    sr = read_header(spool.root / files["sr"])
    # An image of another series may have the same UID.
    series = {one.sop_instance_uid: one.series_uid for one in cited_instances(sr)}
    return stored_images(record, sr, lambda uid: spool.find_image(record["study_uid"], uid, series[uid]))


def plain_text(text: str) -> str:
    """The text as a report holds it, whichever line ends the browser sent."""
    return "\n".join(line.rstrip() for line in text_lines(text)).strip()


def _check_rule_outs(review: Review, record: ReportRecord, has_failed: bool) -> None:
    """Refuses to keep rule-outs and bounds that no longer hold, since the new report would send them again."""
    remedy = "Withdraw its findings."
    if review.missed:
        raise InputError(f"The model ruled out {listed(review.missed)}, but the label says otherwise. {remedy}")
    said = "rule-outs" if "ruled_out" in record["findings"].values() else "intervals" if is_bounded(record) else ""
    if said and (review.suspended or has_failed):
        cause = "it has since failed on the study" if has_failed else "a drift alarm concerns this patient's group"
        raise InputError(f"The model's {said} can't be sent again: {cause}. {remedy}")


def _check_rule_ins(review: Review, calibration: Calibration, states: Mapping[str, State]) -> None:
    for name, finding in calibration.findings.items():
        if finding.ppv and name in review.shifted and states[name] == "ruled_in":
            raise InputError(
                f"The rule-in of {calibration.task.finding_title(name)} can't be sent again: a drift alarm concerns "
                "its predictive value. Withdraw the model's findings."
            )


def _check_urgency(review: Review, calibration: Calibration, states: Mapping[str, State]) -> None:
    """The reader may be right against the findings that they keep, but must have noticed."""
    own = {calibration.task.finding_title(name): states[name] for name in calibration.findings}
    ruled_in, ruled_out = ([title for title in own if own[title] == state] for state in ("ruled_in", "ruled_out"))
    if review.urgency == "none" and ruled_in:
        discord = f"You report nothing to act on, but keep the model's rule-in of {listed(ruled_in)}."
    elif review.urgency == "critical" and ruled_out and not ruled_in:
        discord = f"You report a critical finding, but keep the model's rule-out of {listed(ruled_out)}."
    elif review.urgency == "other" and ruled_out and len(ruled_out) == len(own):
        discord = f"You report a finding, but keep the model's rule-out of {listed(ruled_out)}."
    else:
        return
    if review.confirmed != review.urgency:
        raise DiscordError(f"Nothing was signed yet. {discord} Withdraw its findings, or confirm that you mean both.")


def _check_signable(cases: list[ReportedImage], run: str) -> None:
    if run == "failed":
        raise InputError("The model failed on the study in its current form, so this report may not fit its images.")
    if run == "withdrawn":
        raise InputError("The model's report is withdrawn, and may cite images that are no longer this study's.")
    if not all(source.file.exists() for case in cases for source in case.sources):
        raise InputError("The images are no longer stored, so nothing can be verified. Send the study again.")


def _checked_text(typed: str) -> str:
    if not 0 < len(text := plain_text(typed)) <= MAX_CHARACTERS:
        raise InputError(
            f"A report's text must have 1 to {MAX_CHARACTERS:,} characters, but this one has {len(text):,}."
        )
    return text


def _advance(connection: Connection, seen: Revision) -> None:
    """The next revision, with the same images and runs. Only one of several people who saw `seen` gets it."""
    untouched = (studies.c.id == seen.study) & (studies.c.revision == seen.number) & (studies.c.state == "done")
    if not connection.execute(studies.update().where(untouched).values(revision=seen.number + 1)).rowcount:
        raise StaleError
    same = ("study", "model", "state", "tries", "reason")
    copies = select(literal(seen.number + 1), *runs.c[same])
    copies = copies.where(runs.c.study == seen.study, runs.c.revision == seen.number)
    connection.execute(runs.insert().from_select(["revision", *same], copies))
