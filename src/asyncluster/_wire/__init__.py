"""What travels between processes, and how. docs/protocol.md is the specification."""
