"""From a file's bytes to the network's input: decoding, resizing and preprocessing."""
