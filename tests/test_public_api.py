"""Every public name and signature, against the list in `samples/public-api.txt`.

After adding to the interface, write the list again with `python -m tests.test_public_api`.
A line that changes or goes breaks users' programs.
"""

import dataclasses
import inspect
import re
from pathlib import Path

import tropism
from tropism.compat import tensorforce
from tropism.evaluation.appraise import Appraisal
from tropism.evaluation.check import Findings
from tropism.evaluation.gradients import Gradients
from tropism.experiments.train_many import Agents
from tropism.experiments.tune_report import Trial, Tuning
from tropism.explain.rules import Explanation
from tropism.metrics.statistics import Summary

LIST = Path(__file__).parent / "samples" / "public-api.txt"
RESULTS = Agents, Appraisal, Explanation, Findings, Gradients, Summary, Trial, Tuning
DOCUMENTED = {
    "Actor": "parameters normalizer carry_size with_parameters with_normalizer distribution",
    "Algorithm": "init policy update rollout_length resolve regroup replace",
    "Critic": "parameters regroup assess",
    "Problem": "envs observations actions",
    "Replay": "empty add recent draw priorities reprioritize rows returns_to_go",
}
"""The members of `tropism.extend`'s classes that docs/extending.md lists."""


def signature(function):
    """Return the parameters with their kinds and defaults, but without annotations."""
    found = inspect.signature(function)
    plain = [x.replace(annotation=x.empty) for x in found.parameters.values()]
    return re.sub(r"=([A-Z]\w+)\(.*\), \*", r"=\1(), *", str(inspect.Signature(plain)))


def members(kind):
    fields = [x.name for x in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    if kind.__name__ in DOCUMENTED:
        return DOCUMENTED[kind.__name__].split()
    if issubclass(kind, tropism.extend.Algorithm | tropism.Network) or hasattr(kind, "to_json"):
        return [*fields, "replace"]
    ours = [base for base in kind.__mro__ if base.__module__.startswith("tropism")]
    names = [name for base in ours for name in [*vars(base), *inspect.get_annotations(base)]]
    hidden = re.compile(r"_(?!_call__)|set_\w+_request")  # scikit-learn adds the latter.
    return [name for name in {*fields, *names} if not hidden.match(name)]


def lines(name, value):
    yield name + (signature(value) if inspect.isfunction(value) else "")
    if inspect.isclass(value):
        if value in (tropism.Agent, tropism.SoftTreeClassifier, tensorforce.Runner):
            yield name + signature(value)
        for member in members(value):
            assert hasattr(value, member) or any(
                member in inspect.get_annotations(base) for base in value.__mro__
            ), f"{name}.{member}"
            found = getattr(value, member, None)
            yield f"{name}.{member}" + (signature(found) if inspect.isroutine(found) else "")


def public_api():
    found = {kind.__name__: kind for kind in RESULTS}
    found["tropism.SoftTreeClassifier"] = tropism.SoftTreeClassifier
    for module in (tropism, tropism.extend, tropism.optim, tensorforce):
        found |= {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
    return sorted(line for name, value in found.items() for line in lines(name, value))


def test_the_public_names_and_signatures_are_the_listed_ones():
    assert public_api() == LIST.read_text().splitlines()


if __name__ == "__main__":
    LIST.write_text("\n".join(public_api()) + "\n")
