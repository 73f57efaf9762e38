"""What the methods that end in a distribution over weights, or in a set of them, have in common."""
