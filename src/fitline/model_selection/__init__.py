"""Model selection: train-test splits, cross-validation, term searches and model comparison."""
