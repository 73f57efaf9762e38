"""The steps that fit a converted model to data. Each leaves the model as it was if it fails."""
