"""Reads the argument `mlflow`, which says where runs are sent."""

import dataclasses
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from tropism.storage.runs import RunFolder
from tropism.utils.credentials import redact
from tropism.utils.errors import TropismError, suggest, warn
from tropism.utils.optional import require_extra

MlflowOption = bool | str | Mapping[str, Any] | None

_NAMES = ("experiment", "run_name", "tags")
_URI = re.compile(r"[A-Za-z][\w+.-]*://.*|file:.*|databricks", re.DOTALL)
_BARE_ADDRESS = re.compile(r"(\S*@)?(localhost|[\w-]+(\.[\w-]+)+):\d+(/\S*)?|\S+:\S+@\S+")
_LOGIN = re.compile(r"(?<=://)(?!/)((?:(?!\?\w+=).)*)@", re.DOTALL)
"""All before a URI's last `@`, since a password may hold any character, but not its query."""
_ABSOLUTE = re.compile(r"(?!sqlite:///[^/])[\w+.-]+://|databricks$|(file:)?/")


@dataclasses.dataclass(frozen=True, repr=False)
class Target:
    """A tracking store, and the place of a new run in it."""

    uri: str | None
    """It may hold a credential. None is MLflow's default store."""
    working_folder: Path
    experiment: str | None = None
    run_name: str | None = None
    tags: Mapping[str, str] = dataclasses.field(default_factory=dict)
    earlier_run: str | None = None
    """The MLflow run that a folder's training continues."""
    active_run: str | None = None
    experiment_id: str | None = None
    """The experiment that `mlflow.set_experiment` or the environment has chosen."""

    @property
    def store(self) -> str:
        """A name for the store that is safe to print and to save."""
        if self.uri is None:
            return f"the default store in {self.working_folder}"
        address = _LOGIN.sub("", redact(self.uri)).partition("?")[0].rstrip("/")
        return address if _ABSOLUTE.match(self.uri) else f"{address} in {self.working_folder}"

    def redact(self, text: str) -> str:
        """Mask the credentials with which the store is reached, and any others."""
        secrets = [os.environ.get(f"MLFLOW_TRACKING_{x}", "") for x in ("PASSWORD", "TOKEN")]
        if login := _LOGIN.search(self.uri or ""):
            password = login[1].split(":", 1)[-1]
            secrets += [password, unquote(password)]
        text = redact(text, {"password": secrets, "address": self.uri})
        return text.replace(login[0], "") if login else text  # It may be too short to be masked.

    def to_json(self) -> dict[str, Any]:
        return {"store": self.store, **{name: getattr(self, name) for name in _NAMES}}


def read_target(option: MlflowOption, run: RunFolder | None = None) -> Target | None:
    """Return where to send a run, or None if it is not tracked.

    A `run` that was tracked before stays tracked. An address that only its folder names is never
    contacted, so the user must have configured or given the same one.
    """
    saved = run.tracking() if run else {}
    if option is False or (option is None and not saved):
        return None
    given = _read_fields(True if option is None else option)
    try:
        require_extra("mlflow", "Tracking", "mlflow")
        target = _with_defaults(_read_fields({x: saved.get(x) for x in _NAMES}) | given)
    except TropismError as error:
        if option is not None:
            raise
        warn(f"The run continues without MLflow. {error}", stacklevel=3)
        return None
    if saved and "uri" not in given and saved.get("store") != target.store:
        warn(
            f"The run was tracked in {saved.get('store')}, and no address that a file names is "
            "contacted, so it continues without MLflow. If you trust that store, give its URI as "
            "mlflow= or --mlflow, now or once the run is finished. mlflow=False ends this warning.",
            stacklevel=3,
        )
        return None
    earlier = str(saved.get("run_id") or "")
    return dataclasses.replace(target, earlier_run=earlier if earlier.isalnum() else None)


def _read_fields(option: Any) -> dict[str, Any]:
    """Check the option, and return it as a dict. No error shows a value, which may be a secret."""
    if option is True:
        return {}
    if isinstance(option, str):
        option = {"uri" if _URI.fullmatch(option) else "experiment": option}
    if not isinstance(option, Mapping):
        raise TropismError(
            "mlflow must be True, an experiment's name, a tracking URI or a dict, got a value of "
            f"type {type(option).__name__}."
        )
    fields = {name: x for name, x in option.items() if x is not None}
    for name, value in fields.items():
        if name not in (known := ("uri", *_NAMES)):
            raise TropismError(f"mlflow has no key {redact(repr(name))}. {suggest(name, known)}")
        if name == "tags" and not isinstance(value, Mapping):
            raise TropismError('The tags of mlflow must be a dict, such as {"plant": "north"}.')
        if name != "tags" and not (isinstance(value, str) and value.strip()):
            raise TropismError(f"The {name} of mlflow must be text that is not empty.")
        if name in ("uri", "experiment") and "://" not in value and _BARE_ADDRESS.fullmatch(value):
            raise TropismError("mlflow was given an address with no scheme. Put http:// before it.")
    tags = fields.get("tags", {})
    fields |= {name: redact(fields[name]) for name in ("experiment", "run_name") if name in fields}
    if tags:
        fields["tags"] = {str(name): redact(str(x), tags) for name, x in tags.items()}
    return fields


def _with_defaults(fields: dict[str, Any]) -> Target:
    """Add what the user has told MLflow itself. Only a program that imported it has a run."""
    variables, mlflow = os.environ, sys.modules.get("mlflow")
    configured = variables.get("MLFLOW_TRACKING_URI") or None  # `set_tracking_uri` sets it too.
    current = mlflow.get_tracking_uri() if mlflow else configured
    fields = {"uri": configured, **fields}
    if current is None or (fields["uri"] or current).rstrip("/") == current.rstrip("/"):
        active = mlflow.active_run() if mlflow else None
        fields["active_run"] = active.info.run_id if active else variables.get("MLFLOW_RUN_ID")
        fields["experiment_id"] = variables.get("MLFLOW_EXPERIMENT_ID")
    return Target(working_folder=Path.cwd(), **fields)
