"""What a report says of its draft. A withheld text never gets this far."""

from dataclasses import dataclass
from typing import Any

STATUS = "Draft report: machine-written and unverified."
WITHHELD = "The draft report is withheld."


@dataclass(frozen=True)
class ReportedDraft:
    """`text` is None if the draft is withheld, and then `notes` tell why."""

    drafter: str
    fingerprint: str
    gate: str
    text: str | None = None
    promise: str = ""
    notes: tuple[str, ...] = ()

    @property
    def status(self) -> str:
        if self.text is None:
            return " ".join((WITHHELD, *self.notes))
        return f"{STATUS} It covers only what is assessed here, and no other image of the study."

    @property
    def provenance(self) -> str:
        return f"Drafter {self.drafter} (fingerprint {self.fingerprint}), gate {self.gate}."

    def record(self) -> dict[str, Any]:
        return {
            "released": self.text is not None,
            "text": self.text,
            "status": self.status,
            "promise": self.promise or None,
            "notes": list(self.notes),
            "drafter": {"name": self.drafter, "fingerprint": self.fingerprint},
            "gate": self.gate,
        }
