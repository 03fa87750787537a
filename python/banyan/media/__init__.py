"""Images and videos, from a client's URL to the pixels that a vision tower reads. Only a model that sees loads PIL."""
