"""Tables as streams of typed row batches, and the map-reduce interface that every pass over the rows uses."""
