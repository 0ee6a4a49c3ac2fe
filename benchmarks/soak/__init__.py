"""Overload a server for minutes with good and bad clients, while its model is swapped."""
