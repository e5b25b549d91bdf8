"""`ja.guard`, which runs a step's checks before the step can donate anything."""
