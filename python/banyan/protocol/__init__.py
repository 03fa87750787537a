"""What the processes, the scheduler and the runner say to each other. Imports no torch."""
