"""Alembic runs this, on the connection and within the transaction that `database.py` gives it."""

from alembic import context

context.configure(**context.config.attributes)
context.run_migrations()
