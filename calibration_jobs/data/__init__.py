"""Images with their labels, class lists, and the mapping from one to the other."""
