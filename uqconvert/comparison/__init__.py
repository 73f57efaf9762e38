"""A model beside its source, and the methods beside each other."""
