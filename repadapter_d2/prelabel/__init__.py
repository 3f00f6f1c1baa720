"""`repadapter predict`: run a model over files and video, and write the results."""
