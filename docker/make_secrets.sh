#!/bin/sh
# Makes the secrets that compose.yml needs, apart from the keyring. Those that exist keep their content.
set -eu
umask 077
cd "$(dirname "$0")"
mkdir -p secrets/keyring
cd secrets

for name in token grafana_password ledger_password; do
  [ -s "$name" ] || openssl rand -hex 24 > "$name"
done
[ -s pgpass ] || echo "*:*:*:*:$(cat ledger_password)" > pgpass

# Prometheus, Grafana and PostgreSQL run as users of their own, so their files must be readable by all.
# Only the files are mounted. On the host, the folder keeps other users out.
chmod 700 .
chmod 644 token grafana_password ledger_password
chmod 600 pgpass # PostgreSQL's client ignores one that others can read
