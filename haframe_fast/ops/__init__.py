"""Autograd Functions and operators around the back ends."""
