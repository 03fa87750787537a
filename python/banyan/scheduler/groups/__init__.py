"""What each running request holds in each cache group: full attention's pages, a sliding window, or a state."""
