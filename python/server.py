"""`python -m server` starts Banyan's HTTP server."""

import sys

from banyan.cli import main

if __name__ == "__main__":
    main(["serve", *sys.argv[1:]])
