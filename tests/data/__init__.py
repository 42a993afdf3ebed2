"""Sample numbers: data sets, tracked loaders and refresh."""
