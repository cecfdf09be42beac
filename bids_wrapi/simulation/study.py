"""Simulated subjects and their gray-matter maps."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.ndimage import gaussian_filter

from bids_wrapi.array_types import Floats
from bids_wrapi.simulation.anatomy import Anatomy
from bids_wrapi.spaces.volume import FWHM_PER_SIGMA

AGING_REGIONS = tuple(
    f"{name}_{hemisphere}"
    for name in ("Hippocampus", "Insula", "Caudate", "Thalamus", "Frontal_Inf_Tri", "Temporal_Sup")
    for hemisphere in "LR"
)


@dataclass(frozen=True)
class Site:
    """The parameters of one simulated site.

    Attributes
    ----------
    ages
        The bounds of the uniform age distribution.
    patient_share
        The fraction of families that are patients.
    regions
        The AAL regions that have the true effect.
    noise
        The standard deviation of the noise, relative to the local gray matter.
    scanner
        The relative standard deviation of the site effect, a pattern added to all its maps.
    regional_noise
        The standard deviation, across regions, of the logarithm of the noise level.
    """

    name: str
    n_subjects: int
    ages: tuple[float, float] = (60, 86)
    patient_share: float = 0.5
    regions: tuple[str, ...] = AGING_REGIONS
    noise: float = 0.08
    scanner: float = 0.0
    regional_noise: float = 0.0


@dataclass(frozen=True)
class Study:
    """The parameters of a simulated study, which are its ground truth.

    Attributes
    ----------
    driver
        The variable that causes the gray-matter loss: `age`, `diagnosis` or `contrast`.
    loss
        The proportion of gray matter lost per decade, in patients, or in the first contrast.
    n_sessions
        The number of sessions per subject, one year apart.
    contrasts
        If given, every session has one map per contrast.
    twins
        Whether subjects come in pairs that share age, diagnosis and most of their noise.
    noise_fwhm_mm
        The smoothness of the noise.
    """

    sites: tuple[Site, ...]
    driver: str = "age"
    loss: float = 0.05
    n_sessions: int = 1
    contrasts: tuple[str, ...] = ()
    twins: bool = False
    noise_fwhm_mm: float = 10.0


@dataclass(frozen=True)
class SimulatedStudy:
    """The samples that `simulate` generates.

    Attributes
    ----------
    table
        One row per sample: participant_id, site, family, diagnosis, age, session and contrast.
    maps : shape (n_samples, n_voxels)
        The values at `anatomy.voxels`.
    """

    study: Study
    anatomy: Anatomy
    table: pd.DataFrame
    maps: Floats


def simulate(study: Study, anatomy: Anatomy, seed: int) -> SimulatedStudy:
    """Simulate subjects and their maps.

    A map is the template times (1 + site effect + noise - loss in the site's regions).

    Returns
    -------
    SimulatedStudy
        Determined by `study`, `anatomy` and `seed`.
    """
    rng = np.random.default_rng(seed)
    table = _draw_subjects(study, rng)

    def draw_random_effect(*columns: str) -> Floats:
        """Draw one noise field per combination of `columns`, shape (n_samples, n_voxels)."""
        groups = table.groupby(list(columns), sort=False).ngroup().to_numpy()
        return _draw_smooth_noise(groups.max() + 1, anatomy, study.noise_fwhm_mm, rng)[groups]

    # The random effects: the columns that define every level, and its relative standard deviation.
    levels: dict[tuple[str, ...], float] = {("family",): 1.0}
    if study.twins:
        levels["participant_id",] = 0.5
    if study.contrasts:
        levels["family", "contrast"] = 0.7
    if study.n_sessions > 1:
        levels["participant_id", "session", "contrast"] = 0.4
    noise = np.sum([std * draw_random_effect(*level) for level, std in levels.items()], axis=0)
    noise /= np.linalg.norm(list(levels.values()))

    if study.driver == "age":
        predictor = (table["age"].to_numpy() - 75) / 10
    else:
        affected = "patient" if study.driver == "diagnosis" else study.contrasts[0]
        predictor = (table[study.driver] == affected).to_numpy(float)
    relative_change = draw_random_effect("site")
    regions = anatomy.atlas.volume[anatomy.voxels]
    for site in study.sites:
        rows = (table["site"] == site.name).to_numpy()
        region_gains = np.exp(site.regional_noise * rng.normal(size=regions.max() + 1))
        relative_change[rows] *= site.scanner
        relative_change[rows] += site.noise * region_gains[regions] * noise[rows]
        relative_change[rows] -= study.loss * np.outer(
            predictor[rows], anatomy.get_region_mask(site.regions)
        )
    maps = (anatomy.gray_matter * (1 + relative_change)).astype(np.float32)
    return SimulatedStudy(study, anatomy, table, maps)


def _draw_subjects(study: Study, rng: np.random.Generator) -> pd.DataFrame:
    """Draw the subjects' ages and diagnoses; return one row per subject, session and contrast."""
    rows = []
    number = 0
    family_size = 2 if study.twins else 1
    for site in study.sites:
        n_families = (site.n_subjects + family_size - 1) // family_size
        ages = rng.uniform(*site.ages, n_families).round(1)
        is_patient = rng.permutation(n_families) < round(site.patient_share * n_families)
        for family in np.arange(site.n_subjects) // family_size:
            number += 1
            rows += [
                {
                    "participant_id": f"sub-{number:03d}",
                    "site": site.name,
                    "family": f"{site.name}{family + 1}",
                    "diagnosis": "patient" if is_patient[family] else "control",
                    "age": round(ages[family] + session, 1),
                    "session": str(session + 1),
                    "contrast": contrast,
                }
                for session in range(study.n_sessions)
                for contrast in study.contrasts or [""]
            ]
    return pd.DataFrame(rows)


def _draw_smooth_noise(
    count: int, anatomy: Anatomy, fwhm: float, rng: np.random.Generator
) -> Floats:
    """Draw independent smooth Gaussian fields of unit variance, shape (count, n_voxels)."""
    sigmas = (fwhm / FWHM_PER_SIGMA / anatomy.grid.voxel_sizes)[::-1]
    fields = np.empty((count, len(anatomy.voxels)), np.float32)
    for batch in np.array_split(fields, 1 + count // 32):
        white = rng.standard_normal((len(batch), *anatomy.grid.shape[::-1]), dtype=np.float32)
        smoothed = gaussian_filter(white, sigmas, truncate=3, axes=(1, 2, 3))
        batch[:] = smoothed.reshape(len(batch), anatomy.grid.size)[:, anatomy.voxels]
    return fields / fields.std()
