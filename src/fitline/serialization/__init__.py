"""A fit outside Python: as a JSON model file, and as SQL."""
