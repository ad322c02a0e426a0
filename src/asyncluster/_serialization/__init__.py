"""Python values as bytes, for the wire and the store."""
