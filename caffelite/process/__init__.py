"""What belongs to the whole process: signals, files, ranks, random state and the log. Internal."""
