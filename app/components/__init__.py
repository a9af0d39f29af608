"""Charts, cards and panels that the tabs are assembled from."""
