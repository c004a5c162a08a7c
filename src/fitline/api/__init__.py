"""The public functions and `Model`. They validate arguments and delegate to the lower layers."""
