"""`from_fmu`, and the settings file that makes an FMU's path the name of an environment."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tropism.utils import settings_files
from tropism.utils.errors import TropismError, suggest
from tropism.utils.optional import require_extra

if TYPE_CHECKING:
    from tropism.envs.fmu.env import FmuEnv

Formula = str | Callable[[Mapping[str, Any]], Any]
TABLE = "fmu"


def from_fmu(
    path: str | os.PathLike[str],
    *,
    reward: Formula,
    actions: Mapping[str, Any] | Sequence[str] | None = None,
    observations: Sequence[str] | None = None,
    step_size: float | None = None,
    horizon: int | None = None,
    parameters: Mapping[str, Any] | None = None,
    inputs: Mapping[str, Formula] | None = None,
    terminated: Formula | None = None,
    info: Mapping[str, Formula] | None = None,
    failure_reward: float | None = None,
) -> "FmuEnv":
    """Make an environment of a co-simulation FMU, of FMI 2 or 3.

    Observations and actions are dicts by the FMU's own names. The environment can copy itself, so
    `train` runs several, and `env_kwargs`, `randomize` and `sweep` set the FMU's parameters.

    Args:
        path: The `.fmu` file. It holds native code, which is run.
        reward: A function of the FMU's variables after a step, which it gets as a mapping by name,
            or a formula such as `"-abs(error) - 1e-4 * power"`.
        actions: The inputs that the policy sets, as a list, or as a dict of `(low, high)` or None
            for the FMU's own bounds. By default they are all inputs that nothing else sets.
        observations: The variables that the policy sees. By default the outputs, and `inputs`.
        step_size: The simulated time from one action to the next. By default the FMU's own.
        horizon: The steps in an episode. By default it lasts until the FMU's stop time.
        parameters: Values of parameters, of initial states and of constant inputs. For a range
            `(low, high)`, each episode draws a value.
        inputs: For inputs that change and are not actions, a function or a formula, as of `time`.
        terminated: A function or a formula that is true where an episode must end.
        info: Further functions or formulas by name, for the metrics or as costs for `limits`.
        failure_reward: If the solver fails, the reward for each step that was left. By default it
            is the lowest reward of that episode and of a few random ones, and at most 0.
    """
    require_extra("fmu", "An FMU", "fmpy")
    from tropism.envs.fmu.env import FmuEnv
    from tropism.envs.fmu.task import Settings, Task

    timing, rest = (step_size, horizon), (parameters, inputs, terminated, info, failure_reward)
    file = Path(path).expanduser().absolute()
    return FmuEnv(Task(Settings(file, reward, actions, observations, *timing, *rest)), {})


def names_an_fmu(source: Any) -> bool:
    return isinstance(source, str) and source.lower().endswith(".fmu")


def settings_path(source: str) -> Path:
    return Path(source).expanduser().with_suffix(".toml")


def from_files(source: str) -> "FmuEnv":
    """Make the environment that the table `[fmu]` of the TOML file beside an FMU describes."""
    path, file = Path(source).expanduser(), settings_path(source)
    if not path.is_file():
        raise TropismError(f"There is no file {source}.")
    table = settings_files.read_file(file).get(TABLE) if file.exists() else None
    if not (isinstance(table, dict) and "reward" in table):
        raise TropismError(
            f"{source} needs a settings file {file} that states at least the reward, such as:\n\n"
            f'[{TABLE}]\nreward = "-abs(error)"\nactions = {{power = [0, 5000]}}\n'
            'observations = ["error", "flow"]\nstep_size = 1.0\nhorizon = 600'
        )
    known = list(inspect.signature(from_fmu).parameters)[1:]
    for key in table.keys() - known:
        raise TropismError(f"[{TABLE}] in {file} has no setting {key!r}. {suggest(key, known)}")
    return from_fmu(path, **table)
