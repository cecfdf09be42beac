"""Every option, declared once for the command line, the config file and the docs."""

from bids_wrapi.config.options import Settings

__all__ = ["Settings"]
