"""Linear-kernel estimators that scikit-learn lacks, with its interface."""

import warnings
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from bids_wrapi.array_types import Floats
from bids_wrapi.confounds.variables import SampleVariables
from bids_wrapi.errors import DataError
from bids_wrapi.estimators.base import KernelEstimator, Task
from bids_wrapi.estimators.data import CrossKernels, TrainingData
from bids_wrapi.estimators.gp import GaussianProcess
from bids_wrapi.estimators.rvm import RelevanceVectorMachine


class _KernelAdapter(BaseEstimator):
    """Builds the kernels of X, and fits a `KernelEstimator` to a batch of one target."""

    _estimator_class: ClassVar[type[KernelEstimator]]

    def __init__(self, kernels: Sequence[Any] | None = None) -> None:
        self.kernels = kernels

    def _fit(self, X: Floats, target: Floats, n_classes: int) -> None:
        """Fit the estimator, and set `coef_`, `intercept_` and the other fitted attributes."""
        labels = np.zeros(X.shape[1]) if self.kernels is None else np.asarray(self.kernels)
        if labels.shape != X.shape[1:]:
            raise ValueError(f"kernels has {labels.size} labels, but X has {X.shape[1]} columns.")
        self.kernel_labels_, indices = np.unique(labels, return_inverse=True)
        self._columns = [np.flatnonzero(indices == k) for k in range(len(self.kernel_labels_))]
        self._mean = X.mean(axis=0)
        self._blocks = self._center_and_split(X)
        kernels, groups = np.array([part @ part.T for part in self._blocks]), np.arange(len(X))
        try:
            self._training = TrainingData.from_kernels(kernels, groups, np.empty((len(X), 0)))
        except DataError as error:
            raise ValueError("All rows of X are identical, so the kernel is zero.") from error
        samples = SampleVariables(target, n_classes, groups, groups, np.zeros_like(groups))
        estimator = self._estimator_class(Task.from_class_count(n_classes))
        self._fitted = fitted = estimator.fit(self._training, samples.encode(target[None]))
        if not fitted.converged.all():
            warnings.warn("The fit did not converge.", ConvergenceWarning, stacklevel=3)

        dual = self._training.to_data_units(fitted.dual[0])
        weights = np.empty((len(dual), X.shape[1]))
        for kernel, columns in enumerate(self._columns):
            weights[:, columns] = dual[:, kernel] @ self._blocks[kernel]
        intercept = fitted.bias[0] - weights @ self._mean
        # Of two classes, the first is positive in bids_wrapi, and the second in scikit-learn.
        sign = -1 if n_classes == 2 else 1
        self.coef_ = sign * weights if n_classes else weights[0]
        self.intercept_ = sign * intercept if n_classes else intercept[0]
        if fitted.log_evidence is not None:
            self.log_evidence_ = float(fitted.log_evidence.sum())
        if fitted.kernel_weights is not None:
            self.kernel_weights_ = fitted.kernel_weights[0].mean(axis=0)

    def _center_and_split(self, X: Floats) -> list[Floats]:
        """Subtract the training mean from X, and return one block of columns for each kernel."""
        return [X[:, columns] - self._mean[columns] for columns in self._columns]

    def _compute_cross_kernels(self, X: Any) -> CrossKernels:
        """Validate X, and compute its centered and scaled kernels with the training samples."""
        parts = self._center_and_split(self._validate_input(X))
        kernels = np.array([new @ train.T for new, train in zip(parts, self._blocks, strict=True)])
        diagonals = np.array([np.vecdot(part, part) for part in parts])
        return self._training.transform(kernels, diagonals, np.empty((len(parts[0]), 0)))

    def _validate_input(self, X: Any) -> Floats:
        """Check that the estimator is fitted, and return X as a validated float array."""
        check_is_fitted(self)
        return validate_data(self, X, reset=False, dtype=float)


class _Regressor(RegressorMixin, _KernelAdapter):
    def fit(self, X: Any, y: Any) -> Self:
        """Fit to X, shape (n_samples, n_features), and y, shape (n_samples,)."""
        X, y = validate_data(self, X, y, dtype=float, y_numeric=True, ensure_min_samples=3)
        self._fit(X, y.astype(float), 0)
        return self

    def predict(self, X: Any) -> Any:
        """Predict the targets, shape (n_samples,)."""
        return self._validate_input(X) @ self.coef_ + self.intercept_


class _Classifier(ClassifierMixin, _KernelAdapter):
    def fit(self, X: Any, y: Any) -> Self:
        """Fit to X, shape (n_samples, n_features), and y, shape (n_samples,)."""
        X, y = validate_data(self, X, y, dtype=float, ensure_min_samples=3)
        check_classification_targets(y)
        self.classes_, target = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError("y has only one class, and a classifier needs two.")
        self._fit(X, target.astype(float), len(self.classes_))
        return self

    def predict_proba(self, X: Any) -> Floats:
        """Predict the probabilities of `classes_`, shape (n_samples, n_classes)."""
        test = self._compute_cross_kernels(X)
        probabilities = self._fitted.predict_proba(test)
        assert probabilities is not None
        return probabilities[0].T

    def predict(self, X: Any) -> np.ndarray:
        """Predict the most probable class. Unlike the command, this ignores the class sizes."""
        indices = self.predict_proba(X).argmax(axis=1)
        return self.classes_[indices]


class RVMRegressor(_Regressor):
    """Relevance vector regression, on the mean of the scaled kernels.

    Parameters
    ----------
    kernels : shape (n_features,), optional
        A label for each column of X. Columns with the same label share a kernel.
    """

    _estimator_class = RelevanceVectorMachine


class RVMClassifier(_Classifier):
    """The logistic relevance vector machine; with more than two classes, one against the rest.

    Parameters
    ----------
    kernels : shape (n_features,), optional
        A label for each column of X. Columns with the same label share a kernel.
    """

    _estimator_class = RelevanceVectorMachine


class GPRegressor(_Regressor):
    """A Gaussian process whose noise and kernel weights maximize the evidence.

    Parameters
    ----------
    kernels : shape (n_features,), optional
        A label for each column of X. Columns with the same label share a kernel.
    """

    _estimator_class = GaussianProcess

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Predict the means and, if `return_std`, the SDs of new targets, noise included."""
        mean = super().predict(X)
        if not return_std:
            return mean
        sd = self._fitted.predict_std(self._compute_cross_kernels(X))
        assert sd is not None
        return mean, sd[0, 0]


class GPClassifier(_Classifier):
    """A probit Gaussian process by expectation propagation, with kernels weighted by evidence.

    Parameters
    ----------
    kernels : shape (n_features,), optional
        A label for each column of X. Columns with the same label share a kernel.
    """

    _estimator_class = GaussianProcess
