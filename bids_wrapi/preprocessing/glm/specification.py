"""The first-level model that the options specify, with its defaults resolved."""

from dataclasses import dataclass, replace

from bids_wrapi.config import Settings
from bids_wrapi.config.options import GLM_OPTIONS, format_flag
from bids_wrapi.errors import UsageError, format_list
from bids_wrapi.io.naming import compute_fingerprint
from bids_wrapi.preprocessing.bold import DEFAULT_MAX_DISPLACEMENT_MM
from bids_wrapi.preprocessing.glm.contrasts import Contrasts, parse_contrasts
from bids_wrapi.preprocessing.glm.stats_model import (
    StatsModel,
    normalize_hrf_name,
    read_stats_model,
)

DEFAULT_HIGH_PASS_HZ = 0.01
DEFAULT_MAX_CENSORED_FRACTION = 0.2


@dataclass(frozen=True)
class GlmSpecification:
    """The model of every run of one task.

    Attributes
    ----------
    task
        The task's label.
    hrf, drift, high_pass
        nilearn's name of the HRF; `cosine`, `polynomial` or `none`; the cosines' cutoff in Hz.
    strategy, max_displacement
        As for `load_denoising`.
    max_censored_fraction
        A run is excluded if a larger fraction of its volumes exceeds `max_displacement`.
    contrasts
        The maps that are weighted sums of regressors.
    single_regressors
        Patterns of the regressors that each get a map.
    stats_model
        If given, it defines the regressors in place of `hrf` and `strategy`.
    """

    task: str
    hrf: str
    drift: str
    high_pass: float
    strategy: tuple[str, ...]
    max_displacement: float
    max_censored_fraction: float
    contrasts: Contrasts
    single_regressors: list[str]
    stats_model: StatsModel | None

    @property
    def variable(self) -> str:
        """The variable whose value is a map's name."""
        return "contrast" if self.contrasts else "condition"

    @property
    def fingerprint(self) -> str:
        """A hash of everything that changes a run's maps, other than the run's files."""
        relevant = replace(self, task="", max_censored_fraction=0.0, stats_model=None)
        return compute_fingerprint(relevant, self.stats_model and self.stats_model.fingerprint)


def validate_glm_options(settings: Settings) -> None:
    """Raise UsageError for an option of the first-level model that would have no effect.

    Parameters
    ----------
    settings
        With or without --glm.
    """
    given = [name for name in GLM_OPTIONS if getattr(settings, name) not in (None, ())]
    if settings.connectivity and not settings.glm:  # it denoises BOLD too
        given = [name for name in given if name not in ("denoise", "censor_fd")]
    if given and not settings.glm:
        flags = format_list(map(format_flag, given))
        raise UsageError(f"{flags} is for the first-level model.\nAdd --glm TASK, or drop it.")
    replaced = [name for name in ("hrf", "denoise") if name in given]
    if settings.stats_model and replaced:
        flags = format_list(map(format_flag, replaced))
        raise UsageError(f"--stats-model defines the regressors, and so does {flags}.\nDrop one.")
    if settings.high_pass is not None and settings.drift not in (None, "cosine"):
        raise UsageError("--high-pass is the cutoff of --drift cosine.\nDrop one of the two.")


def build_specification(settings: Settings) -> GlmSpecification:
    """Resolve the options of the first-level model, reading any --stats-model.

    Parameters
    ----------
    settings
        With --glm. --contrast, --drift and --high-pass take precedence over --stats-model.
    """
    model = read_stats_model(settings.stats_model) if settings.stats_model else None
    contrasts = parse_contrasts(settings.contrast)
    single_regressors = [] if contrasts else ["*"]
    if model and not contrasts:
        contrasts = model.contrasts
        single_regressors = model.dummy_contrasts
    high_pass = settings.high_pass or (model.high_pass if model else DEFAULT_HIGH_PASS_HZ)
    max_displacement = settings.censor_fd
    max_fraction = settings.max_censored
    return GlmSpecification(
        task=(settings.glm or "").removeprefix("task-"),
        hrf=normalize_hrf_name(settings.hrf or "spm"),
        drift=settings.drift or ("cosine" if high_pass else "none"),
        high_pass=high_pass or DEFAULT_HIGH_PASS_HZ,
        strategy=settings.denoise,
        max_displacement=(
            DEFAULT_MAX_DISPLACEMENT_MM if max_displacement is None else max_displacement
        ),
        max_censored_fraction=(
            DEFAULT_MAX_CENSORED_FRACTION if max_fraction is None else max_fraction
        ),
        contrasts=contrasts,
        single_regressors=single_regressors,
        stats_model=model,
    )
