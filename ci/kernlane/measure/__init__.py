"""`kernlane bench`, and the comparison of speed or machine code with another revision."""
