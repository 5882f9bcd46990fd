"""Notices who stops being a member of a workspace, and puts their keys and apps on hold.

The two sources of rules leave different evidence. The database logs every change, so `in_database`
replays that log. A folder shows only its present text, which may be half saved, so `in_folder`
compares one reading with the next. Both report `Findings`, which `holds.record` stores.
"""
