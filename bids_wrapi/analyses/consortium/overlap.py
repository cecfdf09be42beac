"""Detection of subjects that two cohorts share, without a fingerprint of any single subject.

Each subject has a key. In each of `BAND_COUNT` fixed random orders of all possible keys, the sketch
hashes the cohort's first two keys together (MinHash). Two cohorts with Jaccard index J share a
band's hash with probability about J², and disjoint cohorts share none. Recomputing a hash needs the
keys of two members.
"""

import hashlib
from collections.abc import Iterable
from functools import cache

import numpy as np

from bids_wrapi.derivatives.saved import SampleFingerprints

BAND_COUNT = 1024
HASH_LENGTH = 14


def compute_overlap_sketch(fingerprints: SampleFingerprints, rows: Iterable[int]) -> list[str]:
    """Hash pairs of subjects. Summaries store the result, so its definition is a stored format.

    Parameters
    ----------
    rows
        The indices of the cohort's samples in `fingerprints`.

    Returns
    -------
    sketch
        `BAND_COUNT` hashes whose keys are the values of the subjects' maps, and as many whose keys
        are the dataset and the subjects' or families' ids. Each half needs two distinct keys.
    """
    # Unrelated datasets reuse ids, so those keys include the directory and its first table.
    dataset = " ".join(fingerprints.dataset[:2])
    ids = []
    first_maps: dict[str, str] = {}
    for row in rows:
        subject, maps = fingerprints.subjects[row], fingerprints.maps[row]
        first_maps[subject] = min(first_maps.get(subject, maps[0]), *maps)
        ids.append(f"{dataset} {fingerprints.families[row]}")
    return [*_hash_pairs(first_maps.values()), *_hash_pairs(ids)]


def estimate_shared_count(sketch_a: list[str], sketch_b: list[str], total_count: int) -> int:
    """Estimate how many subjects two cohorts share.

    Parameters
    ----------
    total_count
        The sum of the cohorts' sizes.

    Returns
    -------
    count
        0 if no hash is shared, and otherwise at least 2.
    """
    is_shared = np.isin(sketch_a, sketch_b)
    if not is_shared.any():
        return 0
    jaccard = np.sqrt(max(is_shared[:BAND_COUNT].sum(), is_shared[BAND_COUNT:].sum()) / BAND_COUNT)
    return max(round(total_count * jaccard / (1 + jaccard)), 2)


def overlaps_pooled_sites(new: SampleFingerprints, training: SampleFingerprints) -> bool:
    """Return whether new samples include subjects of a site that a pooled model was fitted on.

    Parameters
    ----------
    new, training
        A pooled model has no fingerprint of a subject. Its `dataset` holds the sites' sketches.
    """
    if len(training.dataset) < BAND_COUNT:
        return False
    return not set(training.dataset).isdisjoint(compute_overlap_sketch(new, range(len(new.maps))))


def _hash_pairs(texts: Iterable[str]) -> list[str]:
    keys = _to_integers(set(texts))
    if len(keys) < 2:
        return []
    hashes = []
    for multiplier in _get_multipliers():
        pair = np.partition(keys * multiplier, 1)[:2]  # modulo 2**64
        hashes.append(hashlib.sha256(pair.astype("<u8").tobytes()).hexdigest()[:HASH_LENGTH])
    return hashes


@cache
def _get_multipliers() -> np.ndarray:
    """Return one odd number per band. Multiplication by it permutes the 64-bit integers."""
    return _to_integers(f"band {index}" for index in range(BAND_COUNT)) | np.uint64(1)


def _to_integers(texts: Iterable[str]) -> np.ndarray:
    digests = b"".join(hashlib.sha256(text.encode()).digest()[:8] for text in texts)
    return np.frombuffer(digests, "<u8")
