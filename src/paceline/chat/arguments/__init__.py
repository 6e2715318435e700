"""The ways in which models write a call's arguments. Each is read as JSON, and has a grammar."""
