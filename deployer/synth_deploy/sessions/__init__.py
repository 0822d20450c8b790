"""Optimization sessions and evaluations. A session's life goes through five files:

record.py      what is stored about it
store.py       where that is stored, with its events and its journal
service.py     create, start, pause, cancel and read
launchers.py   start a runner, and say whether it is alive
runner.py      do the work, and store how it ended
"""
