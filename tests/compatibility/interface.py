"""The public interface, a line for each thing promised. To record it: python -m tests.compatibility.interface"""

import inspect
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, get_args, get_origin

from pydantic import BaseModel
from typer.main import get_command

from monai_conformal.cli import app
from monai_conformal.gate.policy import GatePolicy
from monai_conformal.models.bundle import ConformalSettings
from monai_conformal.node.config import NodeConfig
from monai_conformal.node.store.database import paired_ledger
from monai_conformal.node.store.spool import Spool
from monai_conformal.tasks.class_policy import ClassPolicy as Policy
from monai_conformal.tasks.regression_policy import RegressionPolicy
from monai_conformal.tasks.segmentation_policy import SegmentationPolicy
from monai_conformal.web.health import Collector
from monai_conformal.web.server import application
from monai_conformal.web.site import Site
from monai_conformal.web.users import User

SNAPSHOT = Path(__file__).with_name("interface.txt")
PACKAGES = ["", ".transforms", ".handlers", ".metrics", ".inferers", ".networks", ".pipeline"]
FILES = {
    "policy": Policy,
    "regression": RegressionPolicy,
    "segmentation": SegmentationPolicy,
    "gate": GatePolicy,
    "node": NodeConfig,
    "user": User,
    "metadata": ConformalSettings,
}

# Users get these from us and don't construct them.
RESULTS = {
    "Calibration",
    "Decision",
    "Decisions",
    "Evaluation",
    "Gate",
    "GateEvaluation",
    "InputError",
    "Release",
    "Releases",
}
# What is promised of an object, beside how it is made and called.
MEMBERS = {
    "Calibration": "load save id classes findings model policy",
    "Gate": "load save id policy advice",
    "Decision": "id group set findings confidence notes probabilities basis record "
    "estimate interval structures masks possible",
    "Decisions": "sets ruled_in ruled_out to_frame",
    "Evaluation": "to_frame figures save metrics calibration methods_text",
    "GateEvaluation": "to_frame figures save metrics",
    "Releases": "to_frame",
    "Release": "id released p_value notes record",
    "Model": "classes device fingerprint inferer network preprocessing selection",
    "BundleDrafter": "device fingerprint network preprocessing selection",
    "Overlay": "calibrate cases predict transform",
}


def exported():
    modules = [import_module(f"monai_conformal{package}") for package in PACKAGES]
    return {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}


def _signature(function):
    told = [one.replace(annotation=one.empty) for one in inspect.signature(function).parameters.values()]
    return str(inspect.Signature([one for one in told if one.name != "self"]))


def _python():
    for name, thing in exported().items():
        maker = thing.__init__ if inspect.isclass(thing) else thing
        yield name if thing.__name__ in RESULTS else name + _signature(maker)
        if not inspect.isclass(thing):
            continue
        for member in [*MEMBERS.get(thing.__name__, "").split(), "__call__", "aggregate"]:
            found = getattr(thing, member, None)
            if inspect.isfunction(found) or inspect.ismethod(found):
                if found.__module__.startswith("monai_conformal"):
                    yield f"{name}.{member}{_signature(found)}"
            elif member not in ("__call__", "aggregate") and _has_attribute(thing, member):
                yield f"{name}.{member}"


def _has_attribute(kind, name):
    return (
        name in kind.__annotations__
        or name in [*dir(kind), *getattr(kind, "__dataclass_fields__", ())]
        or f"self.{name}" in inspect.getsource(kind)
    )


def _commands(command, words="monai-conformal"):
    yield words
    arguments = [one for one in command.params if one.param_type_name == "argument"]
    for one in command.params:
        name = f"{words} " + (f"<argument {arguments.index(one) + 1}>" if one in arguments else "/".join(one.opts))
        yield f"{name} (required)" if one.required else f"{name} = {one.default}"
        yield from _inside(one.type_descriptor.annotation, name)
    for name, child in getattr(command, "commands", {}).items():
        yield from _commands(child, f"{words} {name}")


def _routes():
    for path, methods in application(None).openapi()["paths"].items():
        for method, about in methods.items():
            yield f"{method.upper()} {path}"
            queries = (one["name"] for one in about.get("parameters", ()) if one["in"] == "query")
            yield from (f"{method.upper()} {path}?{name}" for name in queries)


def _metrics():
    with TemporaryDirectory() as folder:
        config, spool = NodeConfig(storage=folder), Spool(Path(folder))
        with paired_ledger(config, spool) as ledger:
            for family in Collector(Site(config, None, ledger, spool, None, None)).collect():
                yield f"{family.type} {family.name}{{{', '.join(family._labelnames)}}}"


def _keys(model, prefix):
    for key, field in model.model_fields.items():
        if field.is_required():
            yield f"{prefix}{key} (required)"
        else:
            is_block = isinstance(field.default, BaseModel)
            yield prefix + key + ("" if is_block else f" = {_plain(field.default)}")
        yield from _inside(field.annotation, prefix + key)


def _plain(value):
    if isinstance(value, BaseModel):
        return value.model_dump(exclude_defaults=True)
    return [_plain(one) for one in value] if isinstance(value, tuple) else value


def _inside(kind, key):
    if get_origin(kind) is Literal:
        yield from (f"{key} takes {choice}" for choice in get_args(kind))
    elif inspect.isclass(kind) and not get_origin(kind) and issubclass(kind, BaseModel):
        yield from _keys(kind, f"{key}.")
    else:
        for part in get_args(kind):
            yield from _inside(part, key)


def interface():
    keys = (line for file, model in FILES.items() for line in _keys(model, f"{file}: "))
    return [*_python(), *_commands(get_command(app)), *_routes(), *_metrics(), *keys]


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(interface()) + "\n")
