"""The Python API. It runs the same code as the command, and writes the same files."""

from bids_wrapi.api.analyses import analyse, analyse_images
from bids_wrapi.api.rankings import rank_map, ranking_distance
from bids_wrapi.api.results import Results, read_analysis
from bids_wrapi.api.shapes import shoot_momentum
from bids_wrapi.errors import UserError

__all__ = [
    "Results",
    "UserError",
    "analyse",
    "analyse_images",
    "rank_map",
    "ranking_distance",
    "read_analysis",
    "shoot_momentum",
]
