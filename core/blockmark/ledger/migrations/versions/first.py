"""Accounts and receipts."""

import sqlalchemy as sa
from alembic import op

revision = "1"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "blockmark_issuers",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("next_payload", sa.BigInteger, nullable=False),
        sa.Column("imports", sa.BigInteger, nullable=False),
    )
    op.create_table(
        "blockmark_keys",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("issuer", sa.Text, nullable=False),
        sa.Column("has_receipts", sa.Boolean, nullable=False),
    )
    op.create_table(
        "blockmark_ids",
        sa.Column("issuer", sa.Text, primary_key=True),
        sa.Column("payload", sa.BigInteger, primary_key=True),
        sa.Column("account", sa.LargeBinary),
        sa.Column("erased", sa.Boolean, nullable=False),
        sa.Index("blockmark_ids_by_account", "account", "issuer", "payload"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "blockmark_receipts",
        sa.Column("number", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("payload", sa.BigInteger, nullable=False),
        sa.Column("time", sa.Double, nullable=False),
        sa.Column("expires", sa.BigInteger, nullable=False),
        sa.Column("key_id", sa.Text, nullable=False),
        sa.Column("model", sa.Text, nullable=False),
        sa.Column("sealed", sa.LargeBinary, nullable=False),
        sa.Column("phrases", sa.LargeBinary, nullable=False),
        sa.Index("blockmark_receipts_by_payload", "payload"),
        sa.Index("blockmark_receipts_by_expiry", "expires"),
    )
    op.create_table(
        "blockmark_phrases",
        sa.Column("phrase", sa.BigInteger, primary_key=True),
        sa.Column("receipt", sa.BigInteger, primary_key=True),
        sqlite_with_rowid=False,
    )
