"""Files and folders, archives, object stores, text and settings files, and result writers."""
