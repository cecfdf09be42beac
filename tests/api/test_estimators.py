"""The scikit-learn estimators conform to its API and match the command."""

import nibabel as nib
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from sklearn.utils.estimator_checks import check_estimator

from bids_wrapi import api
from bids_wrapi.api.estimators import GPClassifier, GPRegressor, RVMClassifier, RVMRegressor
from tests.helpers import read_tsv

FAST_OPTIONS = {"n_permutations": 19, "no_report": True, "nprocs": 1}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize(
    "estimator_class", [RVMRegressor, RVMClassifier, GPRegressor, GPClassifier]
)
def test_estimator_passes_check_estimator(estimator_class):
    check_estimator(estimator_class())


@pytest.mark.parametrize(
    ("estimator_class", "machine", "target", "method", "column"),
    [
        (RVMRegressor, "rvm", "age", "predict", "prediction"),
        (GPRegressor, "gp", "age", "predict", "prediction"),
        (RVMClassifier, "rvm", "diagnosis", "predict_proba", "probability"),
        (GPClassifier, "gp", "diagnosis", "predict_proba", "probability"),
    ],
)
def test_estimator_matches_command_with_two_kernels(
    study, images, out, estimator_class, machine, target, method, column
):
    table, values = read_tsv(study / "participants.tsv"), np.array([i.dataobj for i in images])
    features = {"a": values, "b": values**2}
    images_by_feature = {
        k: [nib.Nifti1Image(v, images[0].affine) for v in arrays] for k, arrays in features.items()
    }
    options = FAST_OPTIONS | {"n_permutations": 0, "machine": machine, "localize": "none"}
    expected = api.analyse_images(
        images_by_feature, table, out, target=target, **options
    ).predictions()

    x = np.hstack([arrays[:, (values != 0).all(axis=0)] for arrays in features.values()])
    model = estimator_class(kernels=np.repeat(["a", "b"], x.shape[1] // 2))
    actual = cross_val_predict(model, x, table[target], cv=LeaveOneOut(), method=method)
    assert_allclose(actual.reshape(24, -1)[:, 0], expected[column], rtol=1e-4, atol=1e-6)
    if estimator_class is GPRegressor:
        sd = model.fit(x[1:], table[target][1:]).predict(x[:1], return_std=True)[1]
        assert sd[0] == pytest.approx(expected["sd"][0], rel=1e-4)
    if (
        estimator_class is GPClassifier
    ):  # the weights point to the second class, as scikit-learn's do
        margins = x @ model.fit(x, table[target]).coef_[0] + model.intercept_
        assert_array_equal(model.classes_[1 * (margins > 0)], model.predict(x))
