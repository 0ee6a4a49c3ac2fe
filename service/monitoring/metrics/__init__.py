"""What /metrics reports.

Everything is counted in plain numbers on the event loop, where scrapes run too. That needs no
lock, and a scrape never sees an image in one series but not yet in another.
"""
