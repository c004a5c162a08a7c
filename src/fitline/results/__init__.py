"""The fitted model that prediction, post-estimation and reporting read."""
