"""The ledger's tables. A change here needs a migration, and a test compares the two."""

import sqlalchemy as sa

metadata = sa.MetaData()

issuers = sa.Table(
    "blockmark_issuers",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    # Every lower id is taken. Whoever gives out or takes an id holds this row's lock.
    sa.Column("next_payload", sa.BigInteger, nullable=False),
    # How often ids have been taken out of turn, by an import or by a prompt that names one.
    sa.Column("imports", sa.BigInteger, nullable=False),
)

keys = sa.Table(
    "blockmark_keys",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    # The issuer that the key had at its first use. Renaming that must not hand out its ids again.
    sa.Column("issuer", sa.Text, nullable=False),
    sa.Column("has_receipts", sa.Boolean, nullable=False),
)

ids = sa.Table(
    "blockmark_ids",
    metadata,
    sa.Column("issuer", sa.Text, primary_key=True),
    sa.Column("payload", sa.BigInteger, primary_key=True),
    # In UTF-8, since PostgreSQL's text cannot hold every string. Null if the id has no account, or that was erased.
    sa.Column("account", sa.LargeBinary),
    sa.Column("erased", sa.Boolean, nullable=False),
    sa.Index("blockmark_ids_by_account", "account", "issuer", "payload"),
    sqlite_with_rowid=False,
)

receipts = sa.Table(
    "blockmark_receipts",
    metadata,
    sa.Column("number", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
    sa.Column("payload", sa.BigInteger, nullable=False),
    # In seconds since 1970: when the generation began, and when its receipt stops counting.
    sa.Column("time", sa.Double, nullable=False),
    sa.Column("expires", sa.BigInteger, nullable=False),
    sa.Column("key_id", sa.Text, nullable=False),
    sa.Column("model", sa.Text, nullable=False),
    sa.Column("sealed", sa.LargeBinary, nullable=False),
    # Its entries in `phrases`, so that they can be deleted without the key.
    sa.Column("phrases", sa.LargeBinary, nullable=False),
    sa.Index("blockmark_receipts_by_payload", "payload"),
    sa.Index("blockmark_receipts_by_expiry", "expires"),
)

phrases = sa.Table(
    "blockmark_phrases",
    metadata,
    sa.Column("phrase", sa.BigInteger, primary_key=True),
    sa.Column("receipt", sa.BigInteger, primary_key=True),
    sqlite_with_rowid=False,
)
