"""Overload a server for minutes with good and bad clients, amid swaps of its model and kills."""
