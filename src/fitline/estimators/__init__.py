"""The estimators, one per module. `base` defines their interface, and `registry` selects one from the options."""
