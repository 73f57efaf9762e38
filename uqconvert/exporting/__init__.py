"""`export`: one graph from inputs to predictions, with the draws fixed, as ONNX or a torch.export program."""

from uqconvert.exporting.writing import check_destination, export

__all__ = ["check_destination", "export"]
