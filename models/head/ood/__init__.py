"""The out-of-distribution flag, and the reasons that are given for it."""
