"""Retrieval from a table: its best rows for a query, and the loss that trains it."""
