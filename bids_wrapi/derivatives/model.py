"""Conversion between `SavedModel` and the files desc-all_model.json and .npz."""

import hashlib
import io
from pathlib import Path
from typing import Any, cast

import numpy as np

from bids_wrapi.config.loading import export_options, restore_settings
from bids_wrapi.confounds.basis import ConfoundBasis
from bids_wrapi.confounds.registry import load_transformers, save_transformers
from bids_wrapi.derivatives import schemas
from bids_wrapi.derivatives.saved import GapRegression, SampleFingerprints, SavedModel
from bids_wrapi.derivatives.saved_template import export_preprocessing, restore_template
from bids_wrapi.derivatives.schemas import MODEL_FORMAT, MODEL_OPTION_NAMES
from bids_wrapi.derivatives.stored import validate_array
from bids_wrapi.derivatives.uncertainty import export_uncertainty, restore_uncertainty
from bids_wrapi.features.embedding import STATE_NAMES, Embedding
from bids_wrapi.features.mask import Mask
from bids_wrapi.io.atomic import write_atomically, write_json
from bids_wrapi.model_selection.predictor import FeatureWeights, Predictor
from bids_wrapi.spaces.registry import from_record
from bids_wrapi.spaces.volume import VolumeSpace

MODEL_FILE_NAME = "desc-all_model.json"
Arrays = dict[str, Any]


def get_model_path(directory: Path) -> Path:
    """Return the path of a saved model's JSON file.

    Parameters
    ----------
    directory
        An analysis directory, or the JSON file itself.
    """
    return directory if directory.name == MODEL_FILE_NAME else directory / MODEL_FILE_NAME


def write_model(directory: Path, saved: SavedModel) -> None:
    """Write a model's arrays, then the JSON file that holds their checksum.

    Parameters
    ----------
    directory
        The analysis directory.
    saved
        The pooled model.
    """
    arrays: Arrays = {}
    for name, feature in saved.predictor.features.items():
        for key, values in _export_feature_arrays(feature, saved.masks[name]).items():
            arrays[f"{name}_{key}"] = values
    save_arrays = np.savez
    if saved.template:
        arrays["template"] = saved.template.tissues
        save_arrays = np.savez_compressed
    path = directory / MODEL_FILE_NAME
    with write_atomically(path.with_suffix(".npz")) as partial_path:
        save_arrays(partial_path, **arrays)
        checksum = hashlib.sha256(partial_path.read_bytes()).hexdigest()
    write_json(path, MODEL_FORMAT.serialize(_export_model(saved, checksum)))


def read_model(directory: Path) -> SavedModel:
    """Read a saved model, validating its types, shapes and checksum.

    Parameters
    ----------
    directory
        An analysis directory, or its desc-all_model.json.
    """
    path = get_model_path(directory)
    with MODEL_FORMAT.open_record(path) as record:
        content = path.with_suffix(".npz").read_bytes()
        if hashlib.sha256(content).hexdigest() != record.arrays_sha256:
            raise ValueError("the checksum of the .npz beside it differs from arrays_sha256")
        with np.load(io.BytesIO(content), allow_pickle=False) as archive:
            return _restore_model(record, dict(archive), path)


def _export_model(saved: SavedModel, checksum: str) -> schemas.ModelRecord:
    predictor = saved.predictor
    training = saved.training
    gap = saved.gap_line
    features = {
        name: schemas.FeatureRecord(
            entities=saved.kinds[name],
            layout=mask.space.to_record(),
            mask_rule=mask.rule,
            zero_is_gap=mask.zero_is_gap,
            n_components=mask.n_components,
            spread=predictor.features[name].spread,
        )
        for name, mask in saved.masks.items()
    }
    return schemas.ModelRecord(
        settings=_select_model_options(export_options(saved.settings)),
        classes=saved.classes,
        features=features,
        intercept=predictor.intercept.tolist(),
        mean_output=predictor.mean_output.tolist(),
        in_maps=predictor.in_maps.tolist(),
        in_target=predictor.in_target.tolist(),
        mean_target=predictor.mean_target,
        threshold=None if predictor.threshold is None else predictor.threshold.tolist(),
        confounds=[_export_basis(basis) for basis in predictor.confounds],
        site=_export_basis(predictor.site) if predictor.site else None,
        training_sites=saved.sites,
        new_site_gain=predictor.new_site_gain,
        class_means=None if saved.class_means is None else saved.class_means.tolist(),
        gap_line=schemas.GapLineRecord(gap.intercept, gap.slope, gap.site_offsets) if gap else None,
        uncertainty=export_uncertainty(saved.uncertainty),
        training=schemas.TrainingRecord(
            training.dataset, training.subjects, training.families, training.maps
        ),
        has_registrations_template=bool(saved.template and saved.template.is_registration_target),
        preprocessing=export_preprocessing(saved.template),
        arrays_sha256=checksum,
    )


def _restore_model(record: schemas.ModelRecord, arrays: Arrays, path: Path) -> SavedModel:
    n_outputs = len(record.intercept)
    masks = {}
    features = {}
    for name, feature in record.features.items():
        prefix = f"{name}_"
        feature_arrays = {
            key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)
        }
        masks[name] = _restore_mask(feature, feature_arrays)
        n_columns = len(masks[name].voxels) * feature.n_components
        features[name] = _restore_weights(feature, feature_arrays, n_outputs, n_columns)

    settings = restore_settings(_select_model_options(record.settings), path)
    template = None
    space = masks[settings.morphometry[0]].space if settings.morphometry else None
    if space and space.can_resample:
        template = restore_template(
            arrays["template"],
            cast(VolumeSpace, space),
            record.has_registrations_template,
            record.preprocessing,
        )
    class_means = None
    if record.class_means is not None:
        n_rows = len(record.classes) + sum(len(basis.means) for basis in record.confounds)
        class_means = validate_array("class_means", record.class_means, n_rows, n_outputs)
    gap = record.gap_line
    training = record.training
    return SavedModel(
        settings=settings,
        predictor=_restore_predictor(record, features),
        masks=masks,
        classes=record.classes,
        kinds={name: feature.entities for name, feature in record.features.items()},
        gap_line=GapRegression(gap.intercept, gap.slope, gap.site_offsets) if gap else None,
        training=SampleFingerprints(
            training.dataset, training.subjects, training.families, training.maps
        ),
        template=template,
        sites=record.site.categories if record.site else record.training_sites,
        class_means=class_means,
        uncertainty=restore_uncertainty(record.uncertainty, len(record.classes)),
    )


def _restore_predictor(
    record: schemas.ModelRecord, features: dict[str, FeatureWeights]
) -> Predictor:
    n_outputs = len(record.intercept)
    n_basis_columns = sum(len(basis.means) for basis in [*record.confounds, record.site] if basis)
    threshold = None
    if record.threshold is not None:
        threshold = validate_array("threshold", record.threshold, n_outputs)
    return Predictor(
        features=features,
        intercept=np.array(record.intercept),
        mean_output=validate_array("mean_output", record.mean_output, n_outputs),
        mean_target=record.mean_target,
        threshold=threshold,
        confounds=[_restore_basis(basis) for basis in record.confounds],
        site=_restore_basis(record.site) if record.site else None,
        in_maps=validate_array("in_maps", record.in_maps, n_basis_columns, n_outputs),
        in_target=validate_array("in_target", record.in_target, n_basis_columns, n_outputs),
        new_site_gain=record.new_site_gain,
    )


def _select_model_options(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name in MODEL_OPTION_NAMES}


def _export_basis(basis: ConfoundBasis) -> schemas.ConfoundRecord:
    knots = [] if basis.levels else basis.points.tolist()
    return schemas.ConfoundRecord(
        name=basis.name, knots=knots, categories=basis.categories, means=basis.means.tolist()
    )


def _restore_basis(record: schemas.ConfoundRecord) -> ConfoundBasis:
    points = np.array(record.knots or range(len(record.categories)), float)
    means = validate_array(f"means of {record.name}", record.means, len(points))
    return ConfoundBasis(record.name, points, means, tuple(record.categories))


def _export_feature_arrays(feature: FeatureWeights, mask: Mask) -> Arrays:
    return {
        "weights": feature.weights,
        "mean": feature.mean,
        "mask": np.packbits(mask.to_volume(np.ones(len(mask.voxels), bool))),
        "coverage": np.packbits(mask.coverage),
        **save_transformers(feature.transformers),
        **(mask.embedding.export_arrays() if mask.embedding else {}),
    }


def _restore_mask(record: schemas.FeatureRecord, arrays: Arrays) -> Mask:
    space = from_record(record.layout)
    for key in ("mask", "coverage"):
        validate_array(key, arrays[key], (space.size + 7) // 8)
    indices = np.flatnonzero(np.unpackbits(arrays["mask"], count=space.size))
    coverage = np.unpackbits(arrays["coverage"], count=space.size).view(bool)
    return Mask(
        space,
        indices,
        rule=record.mask_rule,
        notes=[],
        coverage=coverage,
        coverage_varies=True,
        zero_is_gap=record.zero_is_gap,
        n_components=record.n_components,
        embedding=Embedding.restore(arrays, len(indices)),
    )


def _restore_weights(
    record: schemas.FeatureRecord, arrays: Arrays, n_outputs: int, n_columns: int
) -> FeatureWeights:
    weights = validate_array("weights", arrays["weights"], n_outputs, n_columns).astype(float)
    mean = validate_array("mean", arrays["mean"], n_columns)
    own_keys = {"weights", "mean", "mask", "coverage", *STATE_NAMES}
    state = {key: arrays[key] for key in arrays.keys() - own_keys}
    for key, values in state.items():
        validate_array(key, values, *values.shape[:-1], n_columns)
    return FeatureWeights(weights, mean, record.spread, load_transformers(state))
