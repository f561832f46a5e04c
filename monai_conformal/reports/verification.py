"""What a report says once a person has approved its text."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Verification:
    """`name` is a DICOM person name. `edited` tells whether `text` differs from the draft."""

    name: str
    organization: str
    text: str
    edited: bool

    @property
    def status(self) -> str:
        return (
            f"Report text verified by {readable_name(self.name)}, {self.organization}. "
            "Only that text is verified: the model's findings are a computer's, and were not verified."
        )

    @property
    def origin(self) -> str:
        if self.edited:
            return "The reviewer edited a machine-written draft. No promise of the draft gate covers edited text."
        return "The reviewer approved a machine-written draft unchanged. It rests on that review, not on the gate."

    def record(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "organization": self.organization,
            "text": self.text,
            "edited": self.edited,
            "origin": self.origin,
        }


def readable_name(name: str) -> str:
    """ "Doe^Jane^^Dr" as "Dr Jane Doe"."""
    family, given, middle, prefix, suffix, *_ = [*name.strip("=").split("=")[0].split("^"), "", "", "", ""]
    return " ".join(filter(None, (prefix, given, middle, family, suffix)))
