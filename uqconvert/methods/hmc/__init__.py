"""Hamiltonian Monte Carlo on the full training set, for the last layer or a small network."""

from uqconvert.methods.hmc.method import HMC

__all__ = ["HMC"]
