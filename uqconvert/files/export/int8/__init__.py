"""An export whose networks compute in 8 bits, and which is calibrated as it ships."""
