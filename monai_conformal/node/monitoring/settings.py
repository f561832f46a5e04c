"""The `monitoring` key of the node file."""

from typing import Annotated

from pydantic import ValidatorFunctionWrapHandler, WrapValidator

from monai_conformal.settings import Rate, Settings

_ENDS = {"0": 0.0, "0.0": 0.0, "0%": 0.0, "1": 1.0, "1.0": 1.0, "100%": 1.0}


def _or_none_or_all(value: object, as_rate: ValidatorFunctionWrapHandler) -> float:
    text = str(value).replace(" ", "")
    return _ENDS[text] if text in _ENDS else float(as_rate(value))


class Monitoring(Settings):
    label_share: Annotated[Rate, WrapValidator(_or_none_or_all)] = 0.05
    delta: Rate = 0.05
    suspend: bool = True
