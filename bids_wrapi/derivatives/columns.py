"""Descriptions of the columns that several output tables share, for their sidecars."""

DESCRIPTIONS = {
    "participant_id": "The subject.",
    "fold": "The cross-validation fold that held this sample out, from 1.",
    "target": "The true class or number.",
    "prediction": "The class or number predicted by the model that had not seen this subject.",
    "decision": "The classifier's output, corrected for any site; larger means the first class.",
    "probability": "The probability of the first class.",
    "sd": "The predictive standard deviation: 95% of targets should lie within 1.96 of it.",
    "prediction_low": "The lower end of the 95% prediction interval.",
    "prediction_high": "The upper end of the 95% prediction interval.",
    "baseline": "What the confounds and harmonised sites alone predict. prediction includes it; "
    "r and r2 are of target and prediction without it.",
    "gap": "prediction less target.",
    "gap_corrected": "gap, less what the cross-validated gaps were at this value of the target.",
    "gap_z": "The normative z score: gap_corrected over its standard deviation in people like the "
    "training subjects. It is n/a if in_training, unless held_out.",
    "site_sd": "At a site that is new to the model and has no --reference, the standard deviation "
    "of the unknown offset that all its predictions or decisions share. Otherwise 0.",
    "missing_weight": "The share of the model's absolute weight that lies where this sample has "
    "no value. The training mean stood in there.",
    "distance_from_mean": "The map's distance from the training mean; a training map's is about 1.",
    "in_training": "Whether the model was trained on a map of this subject or a relative.",
    "held_out": "Whether this is a training sample, whose prediction and gaps are those of the "
    "cross-validation fold that held it out.",
    "fwhm": "The smoothing in mm; for a prediction, the one that its fold chose.",
    "svm_c": "The C that this sample's fold chose.",
    "model": "The model's samples.",
    "feature": "The feature.",
    "n_subjects": "The subjects that were scored.",
    "metric": "The score, of predictions pooled over folds.",
    "value": "The score with the real labels.",
    "chance": "The mean score with permuted labels.",
    "p": "(1 + permutations at least as good) / (1 + permutations).",
    "low": "The lower end of the score's 95% interval.",
    "high": "The upper end of the score's 95% interval.",
    "index": "The region's value in the atlas; 0 for others, the voxels without a label.",
    "name": "The region's name.",
}


def describe_class_columns(classes: tuple[str, ...]) -> dict[str, str]:
    """Describe the columns that are named after classes.

    Returns
    -------
    descriptions
        By column name.
    """
    descriptions = {}
    for name in classes:
        descriptions[f"decision_{name}"] = f"The classifier's output for {name}, against the rest."
        descriptions[f"probability_{name}"] = f"The probability of {name}."
        descriptions[f"predicted_{name}"] = f"How many samples were predicted to be {name}."
    return descriptions
