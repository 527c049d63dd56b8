"""The few operations that everything is made of. Each is a record of arrays and settings that a backend can run."""
