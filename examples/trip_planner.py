"""A recursive agent under one budget: it splits a task, and its workers may split theirs.

clickpen run examples/trip_planner.py:planner "Suggest one thing to see in Rome and one in Paris."
"""

from clickpen import Answer, Budget, Orchestrate

worker = Answer(system="Answer in one or two sentences.")
planner = Budget(Orchestrate(worker=worker, max_depth=2, max_subtasks=2), requests=16, seconds=1800)
