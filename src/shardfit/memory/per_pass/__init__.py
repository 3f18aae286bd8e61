"""`auto` for each forward pass: from the batch in hand and the free memory, a rank turns on what this pass needs.

- `block_costs.py` learns what a block keeps for the backward pass by watching it run, and scales that to other batches.
- `schedule.py` finds the cheapest settings under which the rest of a pass fits.
- `step_log.py` predicts the rest of the pass from the last step's.
- `chooser.py` does all that when a block or a head is called, and `notices.py` says what it has turned on.
- `heads.py` chooses for a head, and `unprepared.py` gives such a choice to models that are never prepared.
"""
