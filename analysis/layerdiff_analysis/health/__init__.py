"""What is wrong in one run, seen with no baseline."""
