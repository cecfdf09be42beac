"""From scans and registrations to maps."""
