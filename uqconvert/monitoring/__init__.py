"""Jobs that run a finished model over new data: `drift`, `rank`, and the records that `predict` prints."""
