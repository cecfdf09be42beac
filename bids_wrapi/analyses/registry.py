"""The registry of analyses."""

from bids_wrapi.analyses.base import Analysis
from bids_wrapi.analyses.baselines import Baselines
from bids_wrapi.analyses.comparison import SubgroupComparison
from bids_wrapi.analyses.connectome import ConnectomeWeights
from bids_wrapi.analyses.evidence import Evidence
from bids_wrapi.analyses.first_level import FirstLevel
from bids_wrapi.analyses.kernel_weights import KernelWeights
from bids_wrapi.analyses.omnibus import OmnibusTest
from bids_wrapi.analyses.pattern import Pattern
from bids_wrapi.analyses.performance import Performance
from bids_wrapi.analyses.quality import Quality
from bids_wrapi.analyses.region_models import RegionModels
from bids_wrapi.analyses.regions import Regions
from bids_wrapi.analyses.searchlight import Searchlight
from bids_wrapi.analyses.shapes import Shapes
from bids_wrapi.analyses.sharing import Sharing
from bids_wrapi.analyses.single_voxel import SingleVoxel
from bids_wrapi.analyses.transfer import Transfer
from bids_wrapi.analyses.uncertainty import Calibration
from bids_wrapi.analyses.univariate import Univariate
from bids_wrapi.analyses.weights import Weights

# The order of computation, of the answer, of the methods, of the report and of the region columns.
ANALYSES: list[type[Analysis]] = [
    Quality,
    FirstLevel,
    Performance,
    Baselines,
    OmnibusTest,
    KernelWeights,
    Weights,
    Regions,
    Pattern,
    Shapes,
    Univariate,
    ConnectomeWeights,
    RegionModels,
    SingleVoxel,
    Searchlight,
    Evidence,
    Transfer,
    SubgroupComparison,
    Calibration,
    Sharing,
]
