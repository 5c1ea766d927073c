"""The command `transfer`."""

import shlex

import tropism
from tropism.cli import arguments, config_files
from tropism.cli.arguments import import_from_current_folder
from tropism.cli.env_arguments import read_env_args
from tropism.cli.saved import load_agent


def transfer(
    run: arguments.SavedAgent,
    env: arguments.Env,
    env_args: arguments.EnvArgs = None,
    changes: arguments.NetworkChanges = None,
    out: arguments.OutFolder = None,
) -> None:
    """Make an agent for a changed environment, which keeps what still fits, in a new run folder."""
    from tropism.agent.agent import core_of
    from tropism.agent.checkpointer import Checkpointer
    from tropism.envs import env_spec
    from tropism.storage.runs import RunFolder

    import_from_current_folder(env)
    kwargs, network = read_env_args(env, env_args), config_files.read_network(changes)
    folder = RunFolder(out or config_files.new_run_folder(env))
    folder.require_unused()
    core = core_of(tropism.transfer(load_agent(run), env, network=network, env_kwargs=kwargs))
    description = {
        **env_spec.describe(env, kwargs),
        "steps": None,
        "envs": core.learner.problem.envs,
    }
    with Checkpointer(folder, None) as checkpointer:
        checkpointer.create(core.learner, description, core.resume_state())
    command = [
        "tropism",
        "resume",
        str(folder.folder),
        "--steps",
        str(core.learner.steps + 100_000),
    ]
    if ":" in env:
        command += ["--env", env]
    print(f"The agent is in {folder.folder}. To continue training: {shlex.join(command)}")
