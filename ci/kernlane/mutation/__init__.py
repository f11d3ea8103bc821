"""`kernlane mutate`: put faults into device code, one at a time, and see which of them the tests notice.

Start reading at `campaign.py`.
"""
