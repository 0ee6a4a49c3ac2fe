"""Folders, archives, text and settings files, and result writers."""
