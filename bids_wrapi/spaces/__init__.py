"""The geometry of maps (volumes, surfaces, tables and connectomes) and their atlases."""
