"""The changes worth trying. Each is a function that proposes a Plan, and a row of `table.REMEDIES`."""
