"""Raw T1w scans to registered tissue maps: the files, the checks and the order of the steps."""
