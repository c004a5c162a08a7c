"""`ModelSpec`: the complete, validated description of how a model is fitted."""
