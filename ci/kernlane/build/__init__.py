"""Build the project under test, in a copy of its source. `project.py` has the steps in order."""
