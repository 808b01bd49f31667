"""Reports on finished runs, and the export of their policies."""
