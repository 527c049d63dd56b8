"""What every layer shares: types, records, settings, and the tracing that turns a planner into a plan."""
