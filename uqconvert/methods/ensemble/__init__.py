"""Deep ensembles: several models joined, or one forked and fine-tuned."""

from uqconvert.methods.ensemble.method import Ensemble

__all__ = ["Ensemble"]
