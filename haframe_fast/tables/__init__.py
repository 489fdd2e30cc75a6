"""A frame's coefficients, as the back ends read them."""
