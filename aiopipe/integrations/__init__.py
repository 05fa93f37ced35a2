"""Special cases for the types of third-party libraries."""
