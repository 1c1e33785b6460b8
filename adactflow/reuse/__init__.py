"""The `reuse` activation, which gives a model the curves that another model has learned."""
