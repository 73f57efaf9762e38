"""What turns a prediction into a decision: detectors and bounds."""
