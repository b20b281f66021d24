"""The Gymnasium-style fronts. Their public names are exported by `vecenv`."""
