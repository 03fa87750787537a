"""What is encoded before a text can run: pictures, and the input of an encoder-decoder."""
