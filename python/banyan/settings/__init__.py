"""The server's settings: their fields, the flags that set them, and the pairs that do not combine."""
