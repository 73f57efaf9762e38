"""`uqconvert serve`: the rows of `predict` over HTTP."""
