"""scikit-learn estimators for tables, with the same encoder and model as `fit --config table`."""
