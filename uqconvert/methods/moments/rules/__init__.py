"""The built-in rules. Importing this package fills the table.

E and V are each element's mean and variance, and a rule takes its inputs as independent Gaussians.

    dropout at rate p       V' = (V + p E^2) / (1 - p)
    a bilinear f(a, b)      V' = f(Va, Eb^2 + Vb) + f(Ea^2, Vb)
    a fixed linear map      V' is the same map of V, with its coefficients squared
    ReLU, a = E / sqrt(V)   E' = E Phi(a) + sqrt(V) phi(a);    V' = V Phi(a) + E' (E - E')
"""

from uqconvert.methods.moments.rules import (  # noqa: F401
    arithmetic,
    attention,
    elementwise,
    linear,
    movement,
    noise,
    norms,
    pooling,
)
