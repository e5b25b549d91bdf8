"""The operators. Each module holds primitives that transpose into each other, and their API."""
