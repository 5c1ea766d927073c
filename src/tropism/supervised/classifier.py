"""The soft decision tree as a scikit-learn estimator."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from tropism.core.types import HostArray
from tropism.explain.rules import Rules
from tropism.nn.network import SoftTree
from tropism.supervised.fit import fit
from tropism.supervised.targets import CROSS_ENTROPY
from tropism.utils.errors import TropismError


class SoftTreeClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A soft decision tree (Frosst and Hinton 2017) for scikit-learn.

    `depth`, `linear_leaves`, `max_leaves`, `sparsity` and `balance` are as for `SoftTree`, and
    `epochs`, `batch_size`, `learning_rate` and `validation` as for `fit`. With `mixture` it
    predicts from all leaves, and otherwise from the most probable, as its rules do.
    """

    def __init__(
        self,
        depth: int = 4,
        *,
        linear_leaves: bool = False,
        max_leaves: int | None = None,
        sparsity: float = 0.0,
        balance: float = 0.1,
        mixture: bool = False,
        epochs: int | None = None,
        batch_size: int = 256,
        learning_rate: float = 3e-3,
        validation: float = 0.0,
        random_state: Any = 0,
    ) -> None:
        self.depth = depth
        self.linear_leaves = linear_leaves
        self.max_leaves = max_leaves
        self.sparsity = sparsity
        self.balance = balance
        self.mixture = mixture
        self.epochs = epochs
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.validation = validation
        self.random_state = random_state

    def fit(self, X: Any, y: Any, probabilities: Any = None) -> Self:
        """Fit the tree to the labels `y`, or to a teacher's `probabilities` of the sorted labels.

        A data frame of probabilities is matched by column name, if its columns are the labels. A
        table of probabilities may also be passed as `y`; its columns are then the classes.
        """
        table = np.asarray(y)
        if probabilities is None and table.dtype.kind == "f" and table.shape[1:] > (1,):
            X, probabilities = validate_data(self, X), y
            self.classes_ = np.sort(getattr(y, "columns", range(table.shape[1])))
        else:
            X, y = validate_data(self, X, y)
            check_classification_targets(y)
            self.classes_, targets = np.unique(y, return_inverse=True)
        if probabilities is not None:
            if set(getattr(probabilities, "columns", ())) == set(self.classes_):
                probabilities = probabilities[list(self.classes_)]
            targets = check_array(probabilities, dtype=np.float32, input_name="probabilities")
            if targets.shape != (shape := (len(X), len(self.classes_))):
                raise ValueError(f"probabilities must have shape {shape}, got {targets.shape}.")
        params = self.get_params()
        tree = SoftTree(**{k: x for k, x in params.items() if k in SoftTree.__dataclass_fields__})
        options = {k: params[k] for k in ("epochs", "batch_size", "learning_rate", "validation")}
        seed = check_random_state(self.random_state).randint(2**31 - 1)
        self._model = fit(tree, X.astype(float), targets, loss=CROSS_ENTROPY, seed=seed, **options)
        return self

    def predict_proba(self, X: Any) -> HostArray:
        check_is_fitted(self)
        X = validate_data(self, X, reset=False)
        probabilities = self._model.probabilities(X, mixture=self.mixture).astype(float)
        return probabilities / probabilities.sum(1, keepdims=True)

    def predict(self, X: Any) -> HostArray:
        index = self.predict_proba(X).argmax(1)
        return self.classes_[index]

    def rules(self, names: Any = None) -> Rules:
        """Return the tree's rules. `names` lists the features, or maps column names to new ones."""
        check_is_fitted(self)
        columns = list(getattr(self, "feature_names_in_", ()))
        if isinstance(names, Mapping):
            if unknown := [name for name in names if name not in columns]:
                raise TropismError(f"The tree was fitted with no column {unknown[0]!r}.")
            names = [names.get(column, column) for column in columns]
        listed = columns if names is None else list(names)
        features = {"input": listed} if listed else {}

        def decide(example: Any, info: Any, mask: Any) -> tuple[HostArray, Any]:
            row = [example[x] for x in columns] if columns and hasattr(example, "keys") else example
            inputs, index = self._model._decide(row, info, mask)
            return inputs, self.classes_[index]

        return self._model._rules({**features, "target": list(self.classes_)}, decide)
