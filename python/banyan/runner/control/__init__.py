"""What the operator orders between steps: new weights, the release of memory, and profiles."""
