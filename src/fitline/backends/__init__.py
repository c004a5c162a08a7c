"""Data sources: in-memory frames, files and Dask, each opened as a `Table`."""
