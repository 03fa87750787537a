"""`banyan check`: whether a launch line would start, and what it would hold."""
