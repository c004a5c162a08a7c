"""Design matrix construction from formula terms, and its reduction to sufficient statistics."""
